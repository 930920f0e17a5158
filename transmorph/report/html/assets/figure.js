// Draws panes and the legend with their annotations, on the page and in the figure that is saved or printed.
// Lengths are in CSS pixels. The scale bar is in the same canvas as the slice, so that nothing can separate them.

const PHASES = ["before", "after"];
const PANE_MARGIN = 16; // Around a slice, for the orientation labels.
const LEGEND_HEIGHT = 48, MAX_LEGEND_WIDTH = 420;
const FIGURE_WIDTH = 900, FIGURE_GAP = 6, FIGURE_PIXEL_RATIO = 3;
const FONT = "12px system-ui, sans-serif";

/** Returns the width and height in mm that contain every view, since all use one scale. @param {Scene} scene */
function getMaxSliceSize({ views }) {
  return [0, 1].map((axis) => Math.max(...views.map(({ edgeVectors }) => Math.abs(edgeVectors[axis]) + Math.abs(edgeVectors[axis + 2]))));
}

/** @param {Scene} scene */
function getPaneAspectRatio(scene) {
  const [width, height] = getMaxSliceSize(scene);
  return clamp(width / height, 0.6, 2.5);
}

/**
 * Returns a pane's scale in pixels per mm, and the matrix from its slice's unit square to pixels.
 * @param {Viewer} viewer @param {View} view @param {number} width @param {number} height
 */
function getPaneGeometry({ scene, zoom, centre }, { edgeVectors, axes: [x, y] }, width, height) {
  const [sliceWidth, sliceHeight] = getMaxSliceSize(scene);
  const scale = zoom * Math.min((width - 2 * PANE_MARGIN) / sliceWidth, (height - 2 * PANE_MARGIN) / sliceHeight);
  const matrix = new DOMMatrix([...edgeVectors.map((length) => length * scale), width / 2, height / 2]);
  return { scale, matrix: matrix.translate(-centre[x], -centre[y]) };
}

/** @param {Viewer} viewer @param {View} view */
const formatSliceIndex = ({ voxel }, { axes }) => `${"ijk"[axes[2]]} = ${voxel[axes[2]]}`;

/**
 * Draws white text with a black outline, which is legible on any image.
 * @param {CanvasRenderingContext2D} context @param {string} text @param {number} x @param {number} y @param {CanvasTextAlign} textAlign
 */
function drawLabel(context, text, x, y, textAlign) {
  Object.assign(context, { font: `600 ${FONT}`, textAlign, textBaseline: "middle", lineJoin: "round" });
  Object.assign(context, { fillStyle: "#fff", strokeStyle: "#000", lineWidth: 3 });
  context.strokeText(text, x, y);
  context.fillText(text, x, y);
}

/** @param {Pane} pane */
function drawCrosshair(pane) {
  const { viewer: { scene, voxel }, view: { axes: [x, y] }, matrix: { a, b, c, d } } = pane;
  const position = normalizePosition(scene, voxel), u = position[x], v = position[y];
  // The gap leaves the voxel visible.
  const gapU = 7 / Math.hypot(a, b), gapV = 7 / Math.hypot(c, d);
  const arms = [`0 ${v}H${Math.max(u - gapU, 0)}`, `1 ${v}H${Math.min(u + gapU, 1)}`, `${u} 0V${Math.max(v - gapV, 0)}`, `${u} 1V${Math.min(v + gapV, 1)}`];
  strokeLines(pane, new Path2D(`M${arms.join("M")}`), COLOURS.crosshair);
}

/** @param {Pane} pane @param {number} scale Pixels per mm. @param {number} width @param {number} height */
function drawScaleBar({ context, viewer }, scale, width, height) {
  const maxLength = width / 4 / scale, power = 10 ** Math.floor(Math.log10(maxLength));
  const length = power * ([5, 2].find((factor) => factor * power <= maxLength) ?? 1);
  drawLabel(context, `${Number(length.toPrecision(1))} ${viewer.scene.unit}`, 6, height - 15, "left");
  context.strokeRect(6, height - 7, length * scale, 2);
  context.fillRect(6, height - 7, length * scale, 2);
}

/**
 * Draws a pane at the context's origin.
 * @param {Viewer} viewer @param {View} view @param {string} phase
 * @param {CanvasRenderingContext2D} context @param {number} width @param {number} height
 */
function drawPane(viewer, view, phase, context, width, height) {
  const { scale, matrix } = getPaneGeometry(viewer, view, width, height), pane = { viewer, view, phase, context, matrix };
  const { draw, getCaption = getPhaseCaption } = viewer.modes[viewer.mode];
  context.save();
  context.beginPath();
  context.rect(0, 0, width, height);
  context.clip();
  context.fillStyle = "#000";
  context.fill();
  draw(pane);
  if (viewer.showsCrosshair) drawCrosshair(pane);
  drawLabel(context, getCaption(pane), 6, 10, "left");
  if (viewer.scene.views.length > 1) drawLabel(context, formatSliceIndex(viewer, view), width - 6, 10, "right");
  const { left, right, top, bottom } = view.orientationLabels;
  if (left) {
    drawLabel(context, left, 4, height / 2, "left");
    drawLabel(context, right, width - 4, height / 2, "right");
    drawLabel(context, top, width / 2, 10, "center");
    drawLabel(context, bottom, width / 2, height - 8, "center");
  }
  drawScaleBar(pane, scale, width, height);
  context.restore();
}

/**
 * Draws a legend at the context's origin: a title, and one line that fits in `width`.
 * @param {Legend} legend @param {CanvasRenderingContext2D} context @param {number} width @param {string} textColour
 */
function drawLegend({ title, bar, swatches = [] }, context, width, textColour) {
  Object.assign(context, { font: FONT, textAlign: "left", textBaseline: "middle", fillStyle: textColour, strokeStyle: "#888", lineWidth: 1 });
  context.fillText(title, 0, 8, width);
  const swatchWidths = swatches.map(([, label]) => context.measureText(label).width + 26);
  let left = 0;
  if (bar) {
    const inset = 20; // For half of the first and the last tick label.
    left = Math.min(width, MAX_LEGEND_WIDTH) - swatchWidths.reduce((sum, swatchWidth) => sum + swatchWidth, 0);
    const barWidth = left - 2 * inset, gradient = context.createLinearGradient(inset, 0, inset + barWidth, 0);
    context.textAlign = "center";
    bar.ticks.forEach((tick, index) => {
      const x = inset + (barWidth * index) / (bar.ticks.length - 1);
      context.fillRect(x - 0.5, 30, 1, 4);
      context.fillText(tick, x, 41);
    });
    bar.stops.forEach((rgb, index) => gradient.addColorStop(index / (bar.stops.length - 1), `rgb(${rgb})`));
    context.fillStyle = gradient;
    context.strokeRect(inset, 19, barWidth, 12);
    context.fillRect(inset, 19, barWidth, 12);
  }
  swatches.forEach(([colour, label], index) => {
    context.fillStyle = colour;
    context.strokeRect(left + 1, 19, 12, 12);
    context.fillRect(left + 1, 19, 12, 12);
    Object.assign(context, { fillStyle: textColour, textAlign: "left" });
    context.fillText(label, left + 18, 25);
    left += swatchWidths[index];
  });
}

/**
 * Clears a canvas, gives it `pixelRatio` pixels per unit of `width` and `height`, and returns its context.
 * @param {HTMLCanvasElement} canvas @param {number} width @param {number} height @param {number} pixelRatio
 */
function resetCanvas(canvas, width, height, pixelRatio) {
  Object.assign(canvas, { width: Math.round(width * pixelRatio), height: Math.round(height * pixelRatio) });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(pixelRatio, pixelRatio);
  return context;
}

/** Returns a new canvas with all panes and the legend on white. @param {Viewer} viewer */
function drawFigure(viewer) {
  const { views } = viewer.scene, isPlanar = views.length === 1, [columnCount, rowCount] = isPlanar ? [2, 1] : [3, 2];
  const width = Math.floor((FIGURE_WIDTH - FIGURE_GAP) / columnCount - FIGURE_GAP);
  const height = Math.round(width / getPaneAspectRatio(viewer.scene)), top = views[0].name ? 22 : FIGURE_GAP;
  const legendTop = top + rowCount * (height + FIGURE_GAP), figureHeight = legendTop + LEGEND_HEIGHT + FIGURE_GAP;
  const context = resetCanvas(createElement("canvas", {}), FIGURE_WIDTH, figureHeight, FIGURE_PIXEL_RATIO);
  context.fillStyle = "#fff";
  context.fillRect(0, 0, FIGURE_WIDTH, figureHeight);
  views.forEach((view, viewIndex) => PHASES.forEach((phase, phaseIndex) => {
    const [column, row] = isPlanar ? [phaseIndex, 0] : [viewIndex, phaseIndex];
    context.save();
    context.translate(FIGURE_GAP + column * (width + FIGURE_GAP), top + row * (height + FIGURE_GAP));
    Object.assign(context, { font: `600 ${FONT}`, textAlign: "center", fillStyle: "#000" });
    if (row === 0) context.fillText(view.name, width / 2, -6);
    drawPane(viewer, view, phase, context, width, height);
    context.restore();
  }));
  context.translate(FIGURE_GAP, legendTop);
  drawLegend(viewer.modes[viewer.mode].legend, context, FIGURE_WIDTH - 2 * FIGURE_GAP, "#000");
  return context.canvas;
}
