// The report's controls, and the drawing of the page from the viewer's state.

const FLICKER_MS = 600;
const SPOT_ZOOM = 2;
const MAX_WIDTH_RATIO = 1000; // Of the default window's width to the narrowest.
/** The level and width of each preset, in HU. */
const CT_WINDOWS = new Map([
  ["Soft tissue", { level: 40, width: 400 }],
  ["Lung", { level: -600, width: 1500 }],
  ["Bone", { level: 400, width: 1800 }],
  ["Brain", { level: 40, width: 80 }],
]);

/** @param {Scene} scene @param {string} role "fixed" or "moving". */
function getDefaultWindow(scene, role) {
  const [low, high] = scene.windows[role].range;
  return { level: (low + high) / 2, width: high - low };
}

/** @param {Scene} scene @returns {Viewer} */
function createViewer(scene) {
  const voxel = scene.shape.map((length) => (length - 1) >> 1);
  for (const { axes, middleIndex } of scene.views) voxel[axes[2]] = middleIndex;
  return {
    scene, voxel, modes: createModes(scene), mode: "edges", centre: [0.5, 0.5, 0.5], zoom: 1,
    windows: { fixed: getDefaultWindow(scene, "fixed"), moving: getDefaultWindow(scene, "moving") },
    showsCrosshair: true, showsFixed: false, cache: new Map(),
  };
}

/** Returns a function that shows the state in a view's panes and slider. @param {Viewer} viewer @param {View} view @param {() => void} onChange */
function addView(viewer, view, onChange) {
  const section = document.importNode(selectOne("#view", HTMLTemplateElement).content, true), axis = view.axes[2];
  const canvases = selectAll("canvas", HTMLCanvasElement, section);
  const slider = selectOne("input", HTMLInputElement, section), output = selectOne("output", HTMLOutputElement, section);
  selectOne("label", HTMLElement, section).hidden = viewer.scene.views.length === 1;
  selectOne("b", HTMLElement, section).textContent = view.name;
  slider.max = `${viewer.scene.shape[axis] - 1}`;
  slider.ariaLabel = `${view.name} slice`;
  slider.addEventListener("input", () => {
    moveCrosshair(viewer, axis, slider.valueAsNumber);
    onChange();
  });
  canvases.forEach((canvas, index) => {
    canvas.ariaLabel = `${view.name} ${PHASES[index]}`.trim();
    attachGestures(viewer, view, canvas, onChange);
  });
  selectOne("#views", HTMLElement).append(section);
  return () => {
    slider.valueAsNumber = viewer.voxel[axis];
    output.value = formatSliceIndex(viewer, view);
    canvases.forEach((canvas, index) => {
      const { width, height } = canvas.getBoundingClientRect();
      if (width) drawPane(viewer, view, PHASES[index], resetCanvas(canvas, width, height, devicePixelRatio), width, height);
    });
  };
}

/** Returns a function that shows an image's window in its sliders. @param {Viewer} viewer @param {string} role @param {() => void} onChange */
function connectWindow({ scene, windows }, role, onChange) {
  const row = selectOne(`#window-${role}`, HTMLElement), initial = getDefaultWindow(scene, role);
  const [level, width] = selectAll("input", HTMLInputElement, row), outputs = selectAll("output", HTMLOutputElement, row);
  const { values } = scene.images[role === "fixed" ? role : "after"];
  const minWidth = initial.width / MAX_WIDTH_RATIO, maxWidth = 2 * (values[255] - values[0]);
  Object.assign(level, { min: values[0], max: values[255] });
  Object.assign(width, { min: Math.log(minWidth), max: Math.log(maxWidth) }); // Logarithmic.
  row.addEventListener("input", () => {
    windows[role] = { level: level.valueAsNumber, width: Math.exp(width.valueAsNumber) };
    onChange();
  });
  return () => {
    const window = windows[role];
    level.valueAsNumber = window.level = clamp(window.level, values[0], values[255]);
    width.valueAsNumber = Math.log(window.width = clamp(window.width, minWidth, maxWidth));
    [window.level, window.width].forEach((value, index) => (outputs[index].value = `${Number(value.toPrecision(3))}`));
  };
}

/** @param {Viewer} viewer @param {() => void} onChange */
function addButtons(viewer, onChange) {
  const { scene } = viewer, roles = Object.keys(scene.windows), ctRoles = roles.filter((role) => scene.windows[role].isCt);
  /** @param {string} selector @param {string} textContent @param {() => void} action */
  const addButton = (selector, textContent, action) => selectOne(selector, HTMLElement).append(createElement("button", {
    textContent,
    onclick() {
      action();
      onChange();
    },
  }));
  for (const { label, mode, voxel } of scene.spots) {
    addButton("#spots", label, () => {
      Object.assign(viewer, { mode, voxel: [...voxel], showsCrosshair: true });
      zoomToCrosshair(viewer, Math.max(viewer.zoom, SPOT_ZOOM));
      // The legend is between the view's button and the panes, so all three become visible.
      for (const selector of ["#views", `#modes label:has([value="${mode}"])`]) {
        selectOne(selector, HTMLElement).scrollIntoView({ block: "nearest" });
      }
    });
  }
  selectOne("#spots", HTMLElement).hidden = !scene.spots.length;
  addButton("#zoom", "Zoom in", () => zoomToCrosshair(viewer, viewer.zoom * 2));
  addButton("#zoom", "Zoom out", () => zoomToCrosshair(viewer, viewer.zoom / 2));
  addButton("#zoom", "Fit", () => zoomToCrosshair(viewer, 1));
  addButton("#presets", "Auto", () => roles.forEach((role) => (viewer.windows[role] = getDefaultWindow(scene, role))));
  for (const [name, window] of ctRoles.length ? CT_WINDOWS : []) {
    addButton("#presets", name, () => ctRoles.forEach((role) => (viewer.windows[role] = { ...window })));
  }
  addButton("#export", "Save figure", () =>
    createElement("a", { href: drawFigure(viewer).toDataURL(), download: `registration_${viewer.mode}.png` }).click());
  addEventListener("beforeprint", () => {
    // Print a copy, since Chromium would replay the drawing as vectors, at another scale.
    const figure = drawFigure(viewer);
    resetCanvas(selectOne("#figure", HTMLCanvasElement), figure.width, figure.height, 1).drawImage(figure, 0, 0);
  });
}

/** Shows the case that a cohort's index names in the URL. The file itself stays anonymous. */
function showCohortCase() {
  const parameters = getFragmentParameters(), id = parameters.get("case");
  const outlier = parameters.get("outlier"), nextId = parameters.get("next"), filter = new URLSearchParams(parameters.get("index") ?? "");
  selectOne("nav", HTMLElement).hidden = id === null;
  selectOne("h1", HTMLElement).textContent = document.title = id ?? "Registration report";
  Object.assign(selectOne("#outlier", HTMLElement), { hidden: !outlier, textContent: `Outlier in its cohort: ${outlier}.` });
  selectOne("#index", HTMLAnchorElement).href = `../index.html#${filter}`;
  // The index forwards to the next case, since only the index knows the cases after that one.
  filter.set("open", nextId ?? "");
  Object.assign(selectOne("#next", HTMLAnchorElement), { hidden: nextId === null, href: `../index.html#${filter}`, textContent: `Next: ${nextId}` });
}

async function startViewer() {
  showCohortCase();
  addEventListener("hashchange", showCohortCase);
  const scene = await decodeScene(JSON.parse(selectOne("#layers", HTMLElement).textContent)), viewer = createViewer(scene);
  const modes = selectAll("#modes input", HTMLInputElement), crosshair = selectOne("#crosshair", HTMLInputElement);
  const legend = selectOne("#legend", HTMLCanvasElement);
  let frame = 0;
  function requestDrawing() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(drawPage);
  }
  const drawers = [
    ...Object.keys(scene.windows).map((role) => connectWindow(viewer, role, requestDrawing)),
    ...scene.views.map((view) => addView(viewer, view, requestDrawing)),
  ];
  function drawPage() {
    for (const input of modes) input.checked = input.value === viewer.mode;
    for (const help of selectAll("#help p", HTMLElement)) help.hidden = help.dataset.mode !== viewer.mode;
    crosshair.checked = viewer.showsCrosshair;
    for (const draw of drawers) draw();
    const content = viewer.modes[viewer.mode].legend, width = legend.clientWidth;
    drawLegend(content, resetCanvas(legend, width, LEGEND_HEIGHT, devicePixelRatio), width, getComputedStyle(legend).color);
    legend.ariaLabel = [content.title, ...content.bar?.ticks ?? [], ...(content.swatches ?? []).map(([, label]) => label)].join("; ");
    selectOne("#readout", HTMLElement).replaceChildren(...formatReadout(viewer).map(([name, value]) => {
      const row = createElement("div", {});
      row.append(createElement("dt", { textContent: name }), createElement("dd", { textContent: value }));
      return row;
    }));
  }
  for (const input of [...modes, crosshair]) {
    input.addEventListener("change", () => {
      Object.assign(viewer, input === crosshair ? { showsCrosshair: input.checked } : { mode: input.value });
      requestDrawing();
    });
  }
  addButtons(viewer, requestDrawing);
  addEventListener("resize", requestDrawing);
  addEventListener("afterprint", requestDrawing);
  setInterval(() => {
    if (viewer.mode !== "flicker") return;
    viewer.showsFixed = !viewer.showsFixed;
    requestDrawing();
  }, FLICKER_MS);
  selectOne("#views", HTMLElement).style.setProperty("--aspect", `${getPaneAspectRatio(scene)}`);
  selectOne("#script-required", HTMLElement).hidden = true;
  drawPage();
}
