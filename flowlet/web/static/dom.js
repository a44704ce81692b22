// Builds and updates elements. A string only ever becomes a text node, so no name or error can be markup.

export const h = (tag, ...rest) => build(document.createElement.bind(document), tag, ...rest);
export const svg = (tag, ...rest) => build(document.createElementNS.bind(document, SVG), tag, ...rest);

const SVG = "http://www.w3.org/2000/svg";
const present = (nodes) => nodes.flat(Infinity).filter((node) => node != null && node !== false);

// `tag` is like "a.big.muted". The attributes may be left out.
function build(create, tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  const { style = {}, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  // The Content-Security-Policy refuses a style attribute, but allows this.
  for (const [key, value] of Object.entries(style)) element.style.setProperty(key, value);
  element.classList.add(...classes);
  element.append(...present(rest));
  return element;
}

// Changes only what differs, which keeps focus, selection, scrolling and open details through a refresh.
export function update(parent, ...children) {
  const wanted = present(children);
  const keyOf = (node) => node.dataset?.key ?? "";
  const spare = Map.groupBy(parent.childNodes, (node) => `${node.nodeName} ${keyOf(node)}`);
  const kept = wanted.map((node) => spare.get(`${node.nodeName} ${keyOf(node)}`)?.shift());
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, index) => {
    const old = kept[index];
    if (old) alter(old, node);
    if (parent.childNodes[index] !== (old ?? node)) parent.insertBefore(old ?? node, parent.childNodes[index] ?? null);
  });
}

function alter(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  if (old.matches("[data-still-while-open]:has([open])")) return;
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style") old.style.cssText = node.style.cssText;
    else old.setAttribute(name, value);
  }
  update(old, [...node.childNodes]);
}
