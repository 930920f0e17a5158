// Typed access to the document, for both pages.

/**
 * Returns the first element that matches `selector`, which must exist and be of `type`.
 * @template {Element} T
 * @param {string} selector @param {new () => T} type @param {ParentNode} root
 */
function selectOne(selector, type, root = document) {
  const element = root.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} matches no ${type.name}.`);
  return element;
}

/**
 * @template {Element} T
 * @param {string} selector @param {new () => T} type @param {ParentNode} root
 */
function selectAll(selector, type, root = document) {
  return /** @type {T[]} */ ([...root.querySelectorAll(selector)].filter((element) => element instanceof type));
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @returns {HTMLElementTagNameMap[Tag]}
 */
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** The parameters in the URL's fragment, which a browser sends to no server. */
const getFragmentParameters = () => new URLSearchParams(location.hash.slice(1));
