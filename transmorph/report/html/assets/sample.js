// Reads the layers at positions that are given in voxels of the fixed grid.

/** @param {number} value @param {number} low @param {number} high */
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** @param {number[][]} matrix 3 x 4. @param {number[]} point */
const applyAffine = (matrix, point) => matrix.map((row) => row[0] * point[0] + row[1] * point[1] + row[2] * point[2] + row[3]);

/** @param {number[]} shape */
const getStrides = (shape) => [1, shape[0], shape[0] * shape[1]];

/** @param {Mask} mask @param {number} index */
const getBit = (mask, index) => mask.bits[index >> 3] >> (index & 7) & 1;

/** Converts a position to fractions of the field of view. @param {Scene} scene @param {number[]} voxel */
const normalizePosition = (scene, voxel) => voxel.map((index, axis) => (index + 0.5) / scene.shape[axis]);

/** Returns the flat index of a layer's voxel that contains a position. @param {Scene} scene @param {number[]} shape @param {number[]} voxel */
function getNearestIndex(scene, shape, voxel) {
  const strides = getStrides(shape);
  return normalizePosition(scene, voxel).reduce((sum, fraction, axis) => sum + Math.floor(fraction * shape[axis]) * strides[axis], 0);
}

/**
 * Interpolates linearly, and extrapolates up to half a voxel beyond the border if `extrapolate` is set.
 * @param {number[]} shape @param {number[]} position @param {(index: number) => number} getValue
 */
function interpolate(shape, position, getValue, extrapolate = false) {
  const strides = getStrides(shape);
  /** @type {(axis: number, index: number) => number} */
  const interpolateAxis = (axis, index) => {
    if (axis === 3) return getValue(index);
    if (shape[axis] === 1) return interpolateAxis(axis + 1, index);
    const first = clamp(Math.floor(position[axis]), 0, shape[axis] - 2), offset = position[axis] - first;
    const weight = extrapolate ? offset : clamp(offset, 0, 1), start = index + first * strides[axis];
    return (1 - weight) * interpolateAxis(axis + 1, start) + weight * interpolateAxis(axis + 1, start + strides[axis]);
  };
  return interpolateAxis(0, 0);
}

/** Returns the value of a single-channel volume. @param {Scene} scene @param {Volume} volume @param {number[]} voxel */
function sampleVolume(scene, { shape, values, codes }, voxel) {
  const position = normalizePosition(scene, voxel).map((fraction, axis) => fraction * shape[axis] - 0.5);
  return interpolate(shape, position, (index) => values[codes[index]]);
}

/** Returns a displacement in RAS mm. @param {Scene} scene @param {string} phase @param {number[]} voxel */
function sampleDisplacement(scene, phase, voxel) {
  const { shape, step, codes } = scene.displacements[phase], nodeCount = countVoxels(shape);
  const position = voxel.map((index, axis) => (index * (shape[axis] - 1)) / Math.max(scene.shape[axis] - 1, 1));
  return [0, 1, 2].map((channel) => step * interpolate(shape, position, (index) => codes[channel * nodeCount + index], true));
}

/**
 * Returns the flat indices of a layer's slice through a position, row by row.
 * @param {Scene} scene @param {number[]} shape @param {View} view @param {number[]} voxel
 */
function getSliceIndices(scene, shape, { axes: [x, y, z] }, voxel) {
  const strides = getStrides(shape), width = shape[x], height = shape[y], indices = new Int32Array(width * height);
  const start = Math.floor(normalizePosition(scene, voxel)[z] * shape[z]) * strides[z];
  for (let row = 0, pixel = 0; row < height; row++) {
    for (let column = 0; column < width; column++) indices[pixel++] = start + column * strides[x] + row * strides[y];
  }
  return { width, height, indices };
}
