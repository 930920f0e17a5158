// Contours are vector paths, so they stay thin and sharp at any slice resolution.
// Each function takes values at the pixel centres of a slice, and returns a path in the slice's unit square.

/**
 * Marching squares.
 * @param {number} width @param {number} height
 * @param {(i: number) => number[][][]} crossings Lists each line's points in the square between four pixel centres,
 *   whose top left one is i.
 */
function traceContours(width, height, crossings) {
  const path = new Path2D();
  for (let y = 0; y < height - 1; y++) {
    for (let x = 0; x < width - 1; x++) {
      for (const points of crossings(y * width + x)) {
        const segments = points.length === 2 ? [points] : points.map((point) => [point, [0.5, 0.5]]);
        for (const [from, to] of segments) {
          path.moveTo((x + 0.5 + from[0]) / width, (y + 0.5 + from[1]) / height);
          path.lineTo((x + 0.5 + to[0]) / width, (y + 0.5 + to[1]) / height);
        }
      }
    }
  }
  return path;
}

/** @param {(i: number) => number} value @param {number} i @param {number} width */
const getCorners = (value, i, width) => [value(i), value(i + 1), value(i + width), value(i + width + 1)];

/** Returns the points at which the edges of a square cross `level`. @param {number[]} corners @param {number} level */
function findLevelCrossings([a, b, c, d], level) {
  /** @param {number} from @param {number} to */
  const findCrossing = (from, to) => (from < level !== to < level ? (level - from) / (to - from) : NaN);
  const points = [[findCrossing(a, b), 0], [findCrossing(c, d), 1], [0, findCrossing(a, c)], [1, findCrossing(b, d)]];
  return points.filter(([x, y]) => !isNaN(x + y));
}

/**
 * @param {Int32Array} bits Bit 0 is set where the next column has another label, and bit 1 where the next row has.
 * @param {number} width @param {number} height
 */
function traceLabelBoundaries(bits, width, height) {
  return traceContours(width, height, (i) => {
    const points = [bits[i] & 1 && [0.5, 0], bits[i + width] & 1 && [0.5, 1], bits[i] & 2 && [0, 0.5], bits[i + 1] & 2 && [1, 0.5]];
    return [points.filter((point) => typeof point === "object")];
  });
}

/** Traces where either coordinate of the `pairs` is an integer. @param {number[]} pairs @param {number} width @param {number} height */
function traceGridLines(pairs, width, height) {
  // Limits the number of lines through one square where the transform is discontinuous.
  const maxLineCount = 8;
  return traceContours(width, height, (i) => [0, 1].flatMap((axis) => {
    const corners = getCorners((index) => pairs[2 * index + axis], i, width);
    const first = Math.ceil(Math.min(...corners));
    const length = Math.min(Math.floor(Math.max(...corners)) - first + 1, maxLineCount);
    return Array.from({ length }, (_, k) => findLevelCrossings(corners, first + k));
  }));
}

/** Canny-style edges: local maxima of the gradient magnitude along its direction, above a threshold. @param {ImageData} pixels */
function traceEdges({ data, width, height }) {
  const pixelCount = width * height;
  /** @param {number} i @param {number} offset */
  const stepX = (i, offset) => i + Math.max(-(i % width), Math.min(offset, width - 1 - (i % width)));
  /** @param {number} i @param {number} offset */
  const stepY = (i, offset) => (i + offset * width >= 0 && i + offset * width < pixelCount ? i + offset * width : i);
  let grey = new Float32Array(pixelCount).map((_, i) => data[4 * i] + data[4 * i + 1] + data[4 * i + 2]);
  // Smoothing grows with the slice size, so that the number of edges on screen stays about constant.
  for (let pass = 0; pass < Math.max(width, height) / 80; pass++) {
    for (const step of [stepX, stepY]) {
      grey = grey.map((value, i, values) => (values[step(i, -1)] + 2 * value + values[step(i, 1)]) / 4);
    }
  }
  /** @param {Float32Array} values @param {typeof stepX} step */
  const computeDifference = (values, step) => values.map((_, i) => values[step(i, 1)] - values[step(i, -1)]);
  const gx = computeDifference(grey, stepX), gy = computeDifference(grey, stepY);
  const magnitude = gx.map((x, i) => Math.hypot(x, gy[i]));
  /** @param {Float32Array} values */
  const deriveAlongGradient = (values) => {
    const dy = computeDifference(values, stepY);
    return computeDifference(values, stepX).map((dx, i) => (dx * gx[i] + dy[i] * gy[i]) / (magnitude[i] || 1));
  };
  const firstDerivative = deriveAlongGradient(magnitude), secondDerivative = deriveAlongGradient(firstDerivative);
  const sorted = magnitude.filter((value) => value > 6).sort();
  // Keep the top 40% of the non-zero gradients, up to 20% of the pixels, and none below 0.2 of the 99th percentile.
  /** @param {number} count */
  const getRanked = (count) => sorted[Math.max(sorted.length - 1 - Math.floor(count), 0)];
  const maxEdgeCount = Math.min(0.4 * sorted.length, 0.2 * pixelCount);
  const threshold = Math.max(getRanked(maxEdgeCount), 0.2 * getRanked(0.01 * sorted.length));
  /** @param {Float32Array} values @param {number} i */
  const computeCellMean = (values, i) => (values[i] + values[i + 1] + values[i + width] + values[i + width + 1]) / 4;
  return traceContours(width, height, (i) => {
    const isEdge = computeCellMean(magnitude, i) >= threshold && computeCellMean(secondDerivative, i) < 0;
    return isEdge ? [findLevelCrossings(getCorners((index) => firstDerivative[index], i, width), 0)] : [];
  });
}
