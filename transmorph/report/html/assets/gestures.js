// Mouse, keyboard and touch input on a pane.

const MAX_ZOOM = 32, ZOOM_STEP = 1.25;
const PAN_STEP = 30; // CSS pixels.
const WINDOW_DRAG_LENGTH = 250; // CSS pixels that move the level by one window width.
const WHEEL_STEP = 40; // Pixels of scrolling per slice, since a touchpad sends many small events.
const ARROW_DIRECTIONS = new Map([["ArrowLeft", [-1, 0]], ["ArrowRight", [1, 0]], ["ArrowUp", [0, -1]], ["ArrowDown", [0, 1]]]);

/** Moves the crosshair along one axis, and a zoomed picture with it. @param {Viewer} viewer @param {number} axis @param {number} index */
function moveCrosshair({ scene: { shape }, voxel, centre, zoom }, axis, index) {
  const step = clamp(index, 0, shape[axis] - 1) - voxel[axis];
  voxel[axis] += step;
  if (zoom > 1) centre[axis] = clamp(centre[axis] + step / shape[axis], 0, 1);
}

/** Sets the zoom, and centres the crosshair unless the whole slices fit. @param {Viewer} viewer @param {number} zoom */
function zoomToCrosshair(viewer, zoom) {
  viewer.zoom = clamp(zoom, 1, MAX_ZOOM);
  viewer.centre = viewer.zoom > 1 ? normalizePosition(viewer.scene, viewer.voxel) : [0.5, 0.5, 0.5];
}

/** @param {Viewer} viewer @param {View} view @param {HTMLCanvasElement} canvas @param {() => void} onChange */
function attachGestures(viewer, view, canvas, onChange) {
  const { scene: { shape, views } } = viewer, [x, y, z] = view.axes;
  /** @typedef {{clientX: number, clientY: number}} ClientPoint */

  /** Returns a screen point in the slice's unit square. @param {ClientPoint} point */
  function locatePoint({ clientX, clientY }) {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    return getPaneGeometry(viewer, view, width, height).matrix.inverse().transformPoint({ x: clientX - left, y: clientY - top });
  }

  /** @param {ClientPoint} point */
  function setCrosshair(point) {
    const position = locatePoint(point);
    viewer.voxel[x] = clamp(Math.floor(position.x * shape[x]), 0, shape[x] - 1);
    viewer.voxel[y] = clamp(Math.floor(position.y * shape[y]), 0, shape[y] - 1);
  }

  /** Zooms by `factor`, and pans so that the anatomy at `from` appears at `to`. @param {ClientPoint} from @param {ClientPoint} to */
  function transformView(from, to, factor = 1) {
    const anchor = locatePoint(from);
    viewer.zoom = clamp(viewer.zoom * factor, 1, MAX_ZOOM);
    const target = locatePoint(to), { centre } = viewer;
    centre[x] = clamp(centre[x] + anchor.x - target.x, 0, 1);
    centre[y] = clamp(centre[y] + anchor.y - target.y, 0, 1);
    // The other planes keep the crosshair in view.
    if (factor !== 1) centre[z] = 0.5 + (normalizePosition(viewer.scene, viewer.voxel)[z] - 0.5) * (1 - 1 / viewer.zoom);
  }

  /** @type {ClientPoint | null} */
  let dragPoint = null;
  /** @param {PointerEvent} event */
  function dragPointer(event) {
    if (!dragPoint) return;
    if (event.buttons & 2) {
      for (const window of Object.values(viewer.windows)) {
        window.level += (window.width * (event.clientY - dragPoint.clientY)) / WINDOW_DRAG_LENGTH;
        window.width *= Math.exp((event.clientX - dragPoint.clientX) / WINDOW_DRAG_LENGTH);
      }
    } else if (event.buttons & 4 || event.shiftKey) transformView(dragPoint, event);
    else setCrosshair(event);
    dragPoint = event;
    onChange();
  }
  canvas.addEventListener("pointerdown", (event) => {
    if (event.pointerType === "touch") return; // One finger scrolls the page.
    canvas.setPointerCapture(event.pointerId);
    dragPoint = event;
    dragPointer(event);
  });
  canvas.addEventListener("pointermove", dragPointer);
  canvas.addEventListener("lostpointercapture", () => (dragPoint = null));
  canvas.addEventListener("pointerup", (event) => {
    if (event.pointerType !== "touch" || pinch) return;
    setCrosshair(event);
    onChange();
  });
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());

  /** @type {(ClientPoint & {distance: number}) | null} */
  let pinch = null;
  /** @param {TouchEvent} event */
  function pinchFingers(event) {
    const [first, second] = event.touches;
    if (!second) return;
    if (event.cancelable) event.preventDefault();
    const distance = Math.max(Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY), 1);
    const middle = { clientX: (first.clientX + second.clientX) / 2, clientY: (first.clientY + second.clientY) / 2 };
    if (pinch && event.type === "touchmove") transformView(pinch, middle, distance / pinch.distance);
    pinch = { ...middle, distance };
    onChange();
  }
  canvas.addEventListener("touchstart", (event) => {
    pinch = null;
    pinchFingers(event);
  }, { passive: false });
  canvas.addEventListener("touchmove", pinchFingers, { passive: false });

  let wheelDistance = 0;
  canvas.addEventListener("wheel", (event) => {
    // Until a pane is clicked, the wheel scrolls the page.
    if (!event.ctrlKey && !document.activeElement?.matches(".view canvas")) return;
    event.preventDefault();
    const distance = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * WHEEL_STEP;
    if (event.ctrlKey || views.length === 1) transformView(event, event, ZOOM_STEP ** -clamp(distance / WHEEL_STEP, -1, 1));
    else if (Math.abs(wheelDistance += distance) >= WHEEL_STEP) {
      moveCrosshair(viewer, z, viewer.voxel[z] - Math.sign(wheelDistance));
      wheelDistance = 0;
    }
    onChange();
  }, { passive: false });

  canvas.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key } = event, [right, down] = ARROW_DIRECTIONS.get(key) ?? [0, 0];
    if (event.shiftKey && (right || down)) transformView({ clientX: right * PAN_STEP, clientY: down * PAN_STEP }, { clientX: 0, clientY: 0 });
    else if (right) moveCrosshair(viewer, x, viewer.voxel[x] + right * Math.sign(view.edgeVectors[0]));
    else if (down) moveCrosshair(viewer, y, viewer.voxel[y] + down * Math.sign(view.edgeVectors[3]));
    else if (key === "PageUp" || key === "PageDown") moveCrosshair(viewer, z, viewer.voxel[z] + (key === "PageUp" ? 1 : -1));
    else if ("+=-".includes(key)) zoomToCrosshair(viewer, viewer.zoom * ZOOM_STEP ** (key === "-" ? -1 : 1));
    else if (key === "0") zoomToCrosshair(viewer, 1);
    else return;
    event.preventDefault();
    onChange();
  });
}
