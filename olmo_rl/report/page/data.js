// What the charts and the rollout browser share.

const RUNS = JSON.parse(document.getElementById("data").textContent);

const byId = (id) => document.getElementById(id);

// The only way in which this page makes elements. A child that is a string becomes text, never markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const count = (number) => number.toLocaleString("en-US");

function figure(value) {
  if (value == null) return "–";
  if (Math.abs(value) >= 1000) return count(Math.round(value));
  return value && Math.abs(value) < 1e-3 ? Number(value.toPrecision(2)).toExponential() : `${+value.toPrecision(3)}`;
}
