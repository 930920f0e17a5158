// The values at the crosshair, as text.

/** @param {number} value @param {number} digitCount */
const formatFixed = (value, digitCount) => (Number(value.toFixed(digitCount)) + 0).toFixed(digitCount); // Never "-0.0".

/** Returns pairs of a name and a value. @param {Viewer} viewer @returns {string[][]} */
function formatReadout({ scene, voxel }) {
  const { unit, masks, images, jacobian } = scene, isRaster = unit === "pixels";
  // Every step of the fixed grid changes the digits shown.
  const spacing = Math.min(...[0, 1, 2].map((axis) => Math.hypot(...scene.voxelToWorld.map((row) => row[axis]))));
  const digitCount = clamp(Math.ceil(-Math.log10(spacing / 4)), 1, 6);
  /** A raster image's RAS position is (-column, -row, 0). @param {number[]} vector */
  const formatVector = (vector) => (isRaster ? [-vector[0], -vector[1]] : vector).map((value) => formatFixed(value, digitCount)).join(", ");
  /** @param {Volume} volume @param {(value: number) => string} format */
  const formatSample = (volume, format) => format(sampleVolume(scene, volume, voxel));
  /** @param {string} name */
  const isInMask = (name) => name in masks && getBit(masks[name], getNearestIndex(scene, masks[name].shape, voxel));

  const displacement = sampleDisplacement(scene, "after", voxel);
  const rows = isRaster ? [["Column, row", voxel.slice(0, 2).join(", ")]] : [
    ["Position, RAS", `${formatVector(applyAffine(scene.voxelToWorld, voxel))} ${unit}`],
    ["Voxel", voxel.join(", ")],
  ];
  rows.push(["Displacement", `${formatFixed(Math.hypot(...displacement), digitCount)} ${unit} (${formatVector(displacement)})`]);
  rows.push(["Jacobian", isInMask("folded") ? "folded" : formatSample(jacobian, (ratio) =>
    `${ratio <= jacobian.values[1] ? "≤ " : ratio >= jacobian.values[254] ? "≥ " : ""}${ratio.toFixed(2)}`)]);
  for (const map of scene.maps) rows.push([map.title, formatSample(map.volume, (value) => `${Number(value.toPrecision(2))} ${map.unit}`)]);
  if (masks.fixedOnly) rows.push(["Unmatched", isInMask("fixedOnly") ? "fixed" : isInMask("movingOnly") ? "moving" : "no"]);
  for (const [name, volume, role] of /** @type {const} */ ([["Fixed", images.fixed, "fixed"], ["Warped", images.after, "moving"]])) {
    const { range: [low, high], isCt } = scene.windows[role], step = 10 ** Math.floor(Math.log10((high - low) / 50));
    if (volume.channelCount === 1) rows.push([name, formatSample(volume, (value) => `≈ ${Number((step * Math.round(value / step)).toPrecision(7))}${isCt ? " HU" : ""}`)]);
  }
  return rows;
}
