// Decodes the volumes that encoding.py encodes. In each, the first axis varies fastest.

/**
 * @typedef {{shape: number[], channelCount: number, values: number[]}} VolumeHeader `values` has each code's value.
 * @typedef {VolumeHeader & {rowCount: number, paddedRowCount: number, jpegs: string[]}} VolumeData
 * @typedef {VolumeHeader & {codes: Uint8Array}} Volume The channels of a voxel are adjacent.
 * @typedef {{shape: number[], bytes: string}} MaskData
 * @typedef {{shape: number[], bits: Uint8Array}} Mask
 * @typedef {{shape: number[], step: number, strides: number[], bytes: string}} FieldData
 * @typedef {{shape: number[], step: number, codes: Int16Array}} Field Three consecutive volumes of nodes.
 *
 * @typedef {object} View
 * @property {string} name
 * @property {number[]} axes The fixed grid's horizontal, vertical and slice axis.
 * @property {number[]} edgeVectors The extent along the first two of them, as screen vectors x, y, x, y in mm.
 * @property {number} middleIndex The initial slice.
 * @property {Record<string, string>} orientationLabels By screen edge.
 *
 * @typedef {object} SceneHeader
 * @property {number[]} shape Of the fixed grid. Layers cover the same field of view, but can be coarser.
 * @property {string} unit
 * @property {number[][]} voxelToWorld
 * @property {number[][]} movingToVoxel From the moving world to the fixed grid, before registration.
 * @property {View[]} views
 * @property {Record<string, {range: number[], isCt: boolean}>} windows For "fixed" and "moving".
 * @property {{label: string, mode: string, voxel: number[]}[]} spots
 */
/**
 * @template V, M, F
 * @typedef {object} Layers
 * @property {Record<string, V>} images "fixed", "before" and "after".
 * @property {V} jacobian
 * @property {Record<string, M[]>} boundaries For the same names as `images`, a mask per axis.
 * @property {Record<string, F>} displacements "before" and "after", in RAS mm.
 * @property {Record<string, M>} masks Any of "folded", "fixedOnly" and "movingOnly".
 * @property {{volume: V, range: number[], title: string, legend: string, unit: string}[]} maps
 */
/**
 * @typedef {SceneHeader & Layers<VolumeData, MaskData, FieldData>} SceneData
 * @typedef {SceneHeader & Layers<Volume, Mask, Field>} Scene
 */

/** @param {number} width @param {number} height */
function createContext(width, height) {
  const canvas = createElement("canvas", { width, height });
  return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
}

/** @param {number[]} shape */
const countVoxels = (shape) => shape[0] * shape[1] * shape[2];

/** @param {VolumeData} data @returns {Promise<Volume>} */
async function decodeVolume({ shape, channelCount, values, rowCount, paddedRowCount, jpegs }) {
  const codes = new Uint8Array(channelCount * countVoxels(shape));
  let length = 0;
  for (const jpeg of jpegs) {
    const image = await createImageBitmap(decodeBase64(jpeg)), { width, height } = image;
    const context = createContext(width, height);
    context.drawImage(image, 0, 0);
    const { data } = context.getImageData(0, 0, width, height);
    for (let top = 0; top < height; top += paddedRowCount) {
      for (let pixel = top * width; pixel < (top + rowCount) * width; pixel++) {
        for (let channel = 0; channel < channelCount; channel++) codes[length++] = data[4 * pixel + channel];
      }
    }
  }
  return { shape, channelCount, values, codes };
}

/** @param {string} text */
function decodeBase64(text) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new Blob([bytes]);
}

/** @param {string} text */
async function decompressBytes(text) {
  const stream = decodeBase64(text).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** @param {MaskData} data @returns {Promise<Mask>} */
const decodeMask = async ({ shape, bytes }) => ({ shape, bits: await decompressBytes(bytes) });

/** @param {FieldData} data @returns {Promise<Field>} */
async function decodeField({ shape, step, strides, bytes }) {
  const planes = await decompressBytes(bytes), codes = new Int16Array(planes.length / 2);
  for (let i = 0; i < codes.length; i++) codes[i] = (planes[i] | planes[codes.length + i] << 8) - 128;
  for (const stride of strides) {
    for (let i = stride; i < codes.length; i++) codes[i] += codes[i - stride];
  }
  return { shape, step, codes };
}

/**
 * @template T, U
 * @param {Record<string, T>} record @param {(value: T) => Promise<U>} decode
 * @returns {Promise<Record<string, U>>}
 */
async function decodeRecord(record, decode) {
  const entries = Object.entries(record).map(async ([name, value]) => [name, await decode(value)]);
  return Object.fromEntries(await Promise.all(entries));
}

/** @param {SceneData} data @returns {Promise<Scene>} */
async function decodeScene(data) {
  return {
    ...data,
    images: await decodeRecord(data.images, decodeVolume),
    jacobian: await decodeVolume(data.jacobian),
    boundaries: await decodeRecord(data.boundaries, (masks) => Promise.all(masks.map(decodeMask))),
    displacements: await decodeRecord(data.displacements, decodeField),
    masks: await decodeRecord(data.masks, decodeMask),
    maps: await Promise.all(data.maps.map(async (map) => ({ ...map, volume: await decodeVolume(map.volume) }))),
  };
}
