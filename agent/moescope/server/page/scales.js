// Turns loads into levels, and levels into colours. A level is in octaves: 0 is as expected, and 1 is twice that.

import { isDark } from "./canvas.js";

const SHADES = 255;
const LOAD_STOPS = [[22, 38, 74], [35, 84, 134], [58, 135, 160], [150, 178, 150], [240, 196, 92], [228, 112, 52], [196, 36, 56]];
const LIGHT_CHANGE_STOPS = [[26, 82, 156], [122, 172, 216], [240, 241, 243], [242, 166, 96], [184, 36, 30]];
const DARK_CHANGE_STOPS = [[140, 200, 255], [48, 110, 176], [40, 46, 56], [178, 92, 40], [255, 176, 96]];
const LOAD_OCTAVES = 3; // Each side of a scale is at least so long. The upper side grows to hold the busiest expert.
const CHANGE_OCTAVES = 2;
const CHANCE_ROUTES = 8; // They are added to both sides of a change, so that a few routes do not look like one.

const pixel = (...channels) => new Uint32Array(Uint8ClampedArray.from(channels).buffer)[0];
const UNUSED = pixel(0, 0, 0, 255), UNKNOWN = pixel(128, 128, 128, 40);

function palette(stops) {
  return Uint32Array.from({ length: SHADES }, (_, shade) => {
    const at = (shade / SHADES) * (stops.length - 1), low = Math.floor(at);
    return pixel(...stops[low].map((part, channel) => part + (stops[low + 1][channel] - part) * (at - low)), 255);
  });
}
const LOAD = palette(LOAD_STOPS), LIGHT_CHANGE = palette(LIGHT_CHANGE_STOPS), DARK_CHANGE = palette(DARK_CHANGE_STOPS);

export const total = (row) => row.reduce((sum, routes) => sum + routes, 0);

// Each cell of `rows` against an even share, or against its share in `usual`. Without routes it is -Infinity, and
// in a row without any it is NaN.
export function levelsOf(rows, columns, usual = null) {
  const levels = new Float32Array(rows.length * columns).fill(NaN);
  rows.forEach((row, at) => {
    const routes = total(row), shares = usual?.[at];
    if (!routes || (usual && shares[0] == null)) return;
    for (let column = 0; column < columns; column++) {
      const own = row[column];
      const ratio = usual ? (own + CHANCE_ROUTES) / (routes * shares[column] + CHANCE_ROUTES) : (own * columns) / routes;
      levels[at * columns + column] = Math.log2(ratio);
    }
  });
  return levels;
}

// Where several cells share a pixel, that of the greatest `weight` is drawn.
export function scaleFor(levels, isChange) {
  const below = isChange ? CHANGE_OCTAVES : LOAD_OCTAVES, middle = (SHADES - 1) / 2;
  let above = below;
  for (let at = 0; at < levels.length; at++) if (levels[at] > above) above = Math.ceil(levels[at]);
  const shades = isChange ? (isDark() ? DARK_CHANGE : LIGHT_CHANGE) : LOAD;
  const colour = (level) => {
    if (level > -Infinity) return shades[Math.round(middle * (1 + Math.max(-1, level / (level > 0 ? above : below))))];
    return level === -Infinity ? UNUSED : UNKNOWN;
  };
  return { below, above, colour, isChange, weight: isChange ? Math.abs : (level) => level };
}
