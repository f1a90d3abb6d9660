// What the charts and the rollout browser share.

const RUNS = JSON.parse(document.getElementById("data").textContent);

const byId = (id) => document.getElementById(id);

// Control characters but tab and newline, separators, and marks that reorder text: a browser shows none of them.
const INVISIBLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function visible(text) {
  return text.replace(INVISIBLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

// The only way in which this page makes elements. A child that is a string becomes text, never markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

const count = (number) => number.toLocaleString("en-US");

// Three digits, or as many as it takes not to pass for a whole number.
function figure(value) {
  if (value == null) return "–";
  if (Math.abs(value) >= 100) return count(Number(value.toFixed(Math.abs(value) < 1000 ? 1 : 0)));
  if (value && Math.abs(value) < 1e-3) return Number(value.toPrecision(2)).toExponential();
  let digits = 3;
  while (digits < 9 && Number.isInteger(Number(value.toPrecision(digits))) && !Number.isInteger(value)) digits++;
  return `${Number(value.toPrecision(digits))}`;
}
