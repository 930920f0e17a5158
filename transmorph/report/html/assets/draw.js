// The display modes: the content of each pane, and the legend.

/**
 * @typedef {object} Viewer
 * @property {Scene} scene
 * @property {Record<string, Mode>} modes
 * @property {string} mode
 * @property {number[]} voxel The crosshair, in voxels of the fixed grid.
 * @property {number[]} centre The position at the centre of each pane, in fractions of the field of view.
 * @property {number} zoom
 * @property {Record<string, {level: number, width: number}>} windows For "fixed" and "moving".
 * @property {boolean} showsCrosshair
 * @property {boolean} showsFixed The phase of the flicker.
 * @property {Map<string, {signature: string, value: unknown}>} cache
 *
 * @typedef {object} Pane One picture: a view, in the first ("before") or second ("after") row.
 * @property {Viewer} viewer
 * @property {View} view
 * @property {string} phase
 * @property {CanvasRenderingContext2D} context
 * @property {DOMMatrix} matrix From a slice's unit square to the context's coordinates.
 *
 * @typedef {object} Legend
 * @property {string} title
 * @property {string[][]} [swatches] Pairs of a colour and a label.
 * @property {{stops: number[][], ticks: string[]}} [bar] Both are evenly spaced.
 *
 * @typedef {{draw: (pane: Pane) => void, legend: Legend, getCaption?: (pane: Pane) => string}} Mode
 */

const COLOURS = { fixed: "#ff8c00", moving: "#2fe0ff", folded: "#ffff00", crosshair: "#3dff6e" };
const DIVERGING_STOPS = [[5, 48, 140], [70, 150, 220], [245, 245, 245], [235, 110, 75], [140, 0, 30]];
const SEQUENTIAL_STOPS = [[20, 12, 60], [105, 30, 125], [195, 60, 100], [248, 140, 50], [252, 245, 170]];
const VOLUME_RATIO_TICKS = [0.25, 0.5, 1, 2, 4];
const MAX_GRID_CELL_COUNT = 24, KNOTS_PER_CELL = 4;

/** Returns the colour at a `fraction` of a colour bar. @param {number[][]} stops @param {number} fraction */
function interpolateColour(stops, fraction) {
  const position = clamp(fraction, 0, 1) * (stops.length - 1), low = Math.min(Math.floor(position), stops.length - 2);
  return stops[low].map((value, channel) => value + (position - low) * (stops[low + 1][channel] - value));
}

/**
 * Computes something of a pane's slice again only if the slice or `parameters` have changed.
 * @template T
 * @param {Pane} pane @param {string} name @param {unknown} parameters @param {() => T} compute
 */
function getCached({ viewer: { cache, voxel }, view }, name, parameters, compute) {
  const key = `${view.axes} ${name}`, signature = JSON.stringify([voxel[view.axes[2]], parameters]);
  if (cache.get(key)?.signature !== signature) cache.set(key, { signature, value: compute() });
  return /** @type {T} */ (cache.get(key)?.value);
}

/** @param {Pane} pane @param {number[]} shape */
const getSlice = ({ viewer, view }, shape) => getSliceIndices(viewer.scene, shape, view, viewer.voxel);

/** Colours a volume's slice on a new canvas. @param {Pane} pane @param {Volume} volume @param {(value: number) => number[]} getColour */
function renderSlice(pane, { shape, channelCount, values, codes }, getColour) {
  const { width, height, indices } = getSlice(pane, shape), pixels = new ImageData(width, height);
  const data = pixels.data.fill(255), table = Uint8ClampedArray.from(values.flatMap(getColour));
  for (let pixel = 0; pixel < indices.length; pixel++) {
    for (let channel = 0; channel < 3; channel++) {
      data[4 * pixel + channel] = table[3 * codes[channelCount * indices[pixel] + channel % channelCount] + channel];
    }
  }
  const context = createContext(width, height);
  context.putImageData(pixels, 0, 0);
  return context.canvas;
}

/** @param {Pane} pane @param {string} name "fixed", "before" or "after". */
function renderImage(pane, name) {
  const { scene, windows } = pane.viewer, { level, width } = windows[name === "fixed" ? name : "moving"];
  return getCached(pane, name, [level, width], () =>
    renderSlice(pane, scene.images[name], (value) => Array(3).fill(255 * ((value - level) / width + 0.5))));
}

/** @param {Pane} pane @param {HTMLCanvasElement} slice */
function paintSlice({ context, matrix: { a, b, c, d, e, f } }, slice, opacity = 1, smooth = true) {
  context.save();
  context.transform(a, b, c, d, e, f);
  Object.assign(context, { globalAlpha: opacity, imageSmoothingEnabled: smooth });
  context.drawImage(slice, 0, 0, 1, 1);
  context.restore();
}

/** @param {Pane} pane @param {string} name */
const paintImage = (pane, name) => paintSlice(pane, renderImage(pane, name));

/** Dims an image, so that lines stay visible on white matter or a bright slide. @param {Pane} pane */
const paintDimmed = (pane, name = pane.phase) => paintSlice(pane, renderImage(pane, name), 0.72);

/** @param {Pane} pane @param {string} name A key of the scene's masks, which may be absent. @param {string} colour */
function paintMask(pane, name, colour) {
  const mask = pane.viewer.scene.masks[name];
  if (!mask) return;
  paintSlice(pane, getCached(pane, name, null, () => {
    const { width, height, indices } = getSlice(pane, mask.shape), context = createContext(width, height);
    context.fillStyle = colour;
    indices.forEach((index, pixel) => getBit(mask, index) && context.fillRect(pixel % width, Math.floor(pixel / width), 1, 1));
    return context.canvas;
  }), 1, false);
}

/** @param {Pane} pane @param {Path2D} lines In the slice's unit square. @param {string} colour */
function strokeLines({ context, matrix }, lines, colour, lineWidth = 1) {
  // Transform the path, not the context, so that the line width is isotropic.
  const path = new Path2D();
  path.addPath(lines, matrix);
  Object.assign(context, { strokeStyle: colour, lineWidth, lineCap: "round" });
  context.stroke(path);
}

/** @param {Pane} pane */
function traceFixedEdges(pane) {
  const maxSize = pane.viewer.zoom < 2 ? 256 : 512;
  return getCached(pane, "edges", [maxSize, pane.viewer.windows.fixed], () => {
    const slice = renderImage(pane, "fixed"), ratio = Math.min(maxSize / Math.max(slice.width, slice.height), 1);
    const width = Math.ceil(slice.width * ratio), height = Math.ceil(slice.height * ratio);
    const context = createContext(width, height);
    context.imageSmoothingQuality = "high";
    context.drawImage(slice, 0, 0, width, height);
    return traceEdges(context.getImageData(0, 0, width, height));
  });
}

/** @param {Pane} pane @param {string} name A key of the scene's boundaries, which may be absent. @param {string} colour @param {number} lineWidth */
function strokeLabels(pane, name, colour, lineWidth) {
  const masks = pane.viewer.scene.boundaries[name];
  if (!masks) return;
  strokeLines(pane, getCached(pane, `labels ${name}`, null, () => {
    const { width, height, indices } = getSlice(pane, masks[0].shape), [x, y] = pane.view.axes;
    const bits = indices.map((index) => getBit(masks[x], index) | getBit(masks[y], index) << 1);
    return traceLabelBoundaries(bits, width, height);
  }), colour, lineWidth);
}

/** Traces a square grid that is attached to the moving image, and undeformed before registration. @param {Pane} pane */
function traceMovingGrid({ viewer: { scene, voxel }, view: { axes: [x, y], edgeVectors: [a, b, c, d] }, phase }) {
  const extents = [Math.hypot(a, b), Math.hypot(c, d)];
  const maxCellCount = Math.min(MAX_GRID_CELL_COUNT, Math.max(scene.shape[x], scene.shape[y]) / 3);
  const cellCounts = extents.map((extent) => (maxCellCount * extent) / Math.max(...extents));
  const [width, height] = cellCounts.map((count) => Math.max(Math.round(KNOTS_PER_CELL * count), 2));
  const pairs = Array.from({ length: width * height }).flatMap((_, i) => {
    const knot = voxel
      .with(x, ((i % width + 0.5) / width) * scene.shape[x] - 0.5)
      .with(y, ((Math.floor(i / width) + 0.5) / height) * scene.shape[y] - 0.5);
    const displacement = sampleDisplacement(scene, phase, knot);
    const moving = applyAffine(scene.voxelToWorld, knot).map((value, axis) => value + displacement[axis]);
    const fractions = normalizePosition(scene, applyAffine(scene.movingToVoxel, moving));
    return [(fractions[x] - 0.5) * cellCounts[0], (fractions[y] - 0.5) * cellCounts[1]];
  });
  return traceGridLines(pairs, width, height);
}

/** @param {Pane} pane */
function paintCheckerboard(pane) {
  const { a, b, c, d } = pane.matrix, lengths = [Math.hypot(a, b), Math.hypot(c, d)];
  const squareSize = Math.max(...lengths) / 8 / 2 ** Math.floor(Math.log2(pane.viewer.zoom));
  const [width, height] = lengths.map((length) => squareSize / length), squares = new Path2D(), path = new Path2D();
  for (let y = 0; y * height < 1; y++) {
    for (let x = y % 2; x * width < 1; x += 2) squares.rect(x * width, y * height, width, height);
  }
  path.addPath(squares, pane.matrix);
  paintImage(pane, pane.phase);
  pane.context.save();
  pane.context.clip(path);
  paintImage(pane, "fixed");
  pane.context.restore();
}

/**
 * Creates a mode that shows the fixed image in the first row, and something else in the second.
 * @param {string} caption @param {Legend} legend @param {(pane: Pane) => void} draw
 * @returns {Mode}
 */
const createComparisonMode = (caption, legend, draw) => ({
  legend,
  draw: (pane) => (pane.phase === "before" ? paintImage(pane, "fixed") : draw(pane)),
  getCaption: (pane) => (pane.phase === "before" ? "Fixed" : caption),
});

/**
 * Paints a map opaquely, so that its colours are those of the legend. Only thin lines show the anatomy.
 * @param {Pane} pane @param {Volume} volume @param {(value: number) => number[]} getColour @param {string} lineColour
 */
function paintMap(pane, volume, getColour, lineColour) {
  paintSlice(pane, getCached(pane, "map", pane.viewer.mode, () => renderSlice(pane, volume, getColour)));
  strokeLines(pane, traceFixedEdges(pane), lineColour, 0.6);
}

/** @param {Scene} scene @returns {Record<string, Mode>} */
function createModes(scene) {
  const { fixed, moving, folded } = COLOURS, maxLogRatio = Math.log(Math.max(...VOLUME_RATIO_TICKS));
  const jacobianLegend = {
    title: `${scene.views.length > 1 ? "Volume" : "Area"} ratio, moving / fixed`,
    bar: { stops: DIVERGING_STOPS, ticks: VOLUME_RATIO_TICKS.map((ratio) => `×${ratio}`) },
    swatches: [[folded, "folded"]],
  };
  const labelSwatches = [["fixed", fixed, "fixed"], ["after", moving, "moving"]].filter(([name]) => name in scene.boundaries);
  const unmatchedSwatches = [[fixed, "only in the fixed image"], [moving, "only in the moving image"]];
  return {
    edges: {
      legend: { title: "Moving image", swatches: [[fixed, "edges of the fixed image"]] },
      draw(pane) {
        paintDimmed(pane);
        strokeLines(pane, traceFixedEdges(pane), fixed, 1.2);
      },
    },
    checkerboard: { legend: { title: "Checkerboard of the fixed and the moving image" }, draw: paintCheckerboard },
    flicker: {
      legend: { title: "The fixed and the moving image, alternately" },
      draw: (pane) => paintImage(pane, pane.viewer.showsFixed ? "fixed" : pane.phase),
      getCaption: (pane) => (pane.viewer.showsFixed ? "Fixed" : getPhaseCaption(pane)),
    },
    labels: {
      legend: { title: "Labels over the moving image", swatches: labelSwatches.map((swatch) => swatch.slice(1)) },
      draw(pane) {
        paintDimmed(pane);
        strokeLabels(pane, "fixed", fixed, 1.8);
        strokeLabels(pane, pane.phase, moving, 1);
      },
    },
    grid: {
      legend: { title: "Moving image", swatches: [[moving, "a square grid that moves with it"]] },
      draw(pane) {
        paintDimmed(pane);
        strokeLines(pane, getCached(pane, `grid ${pane.phase}`, null, () => traceMovingGrid(pane)), moving);
      },
    },
    jacobian: createComparisonMode("Jacobian", jacobianLegend, (pane) => {
      paintMap(pane, scene.jacobian, (ratio) => interpolateColour(DIVERGING_STOPS, (Math.log(ratio) / maxLogRatio + 1) / 2), "#333");
      paintMask(pane, "folded", folded);
    }),
    unmatched: createComparisonMode("Unmatched", { title: "Tissue without a counterpart", swatches: unmatchedSwatches }, (pane) => {
      paintDimmed(pane);
      paintMask(pane, "fixedOnly", fixed);
      paintMask(pane, "movingOnly", moving);
    }),
    fixed: createComparisonMode("After", { title: "The fixed and the warped image" }, (pane) => paintImage(pane, "after")),
    moving: { legend: { title: "Moving image" }, draw: (pane) => paintImage(pane, pane.phase) },
    ...Object.fromEntries(scene.maps.map(({ volume, range: [low, high], title, legend }, index) => {
      const ticks = [0, 1, 2, 3, 4].map((quarters) => `${Number((low + ((high - low) * quarters) / 4).toPrecision(3))}`);
      const mode = createComparisonMode(title, { title: legend, bar: { stops: SEQUENTIAL_STOPS, ticks } }, (pane) =>
        paintMap(pane, volume, (value) => interpolateColour(SEQUENTIAL_STOPS, (value - low) / (high - low)), "#bbb"));
      return [`map${index}`, mode];
    })),
  };
}

/** @param {Pane} pane */
const getPhaseCaption = (pane) => (pane.phase === "before" ? "Before" : "After");
