// Making elements and writing numbers. Users' names and paths reach the page only as text nodes and attributes.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const count = (number) => number.toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const photos = (number) => (number === 1 ? "1 photo" : `${count(number)} photos`);

function tell(text, isFault = false) {
  byId("message").textContent = text;
  byId("message").classList.toggle("fault", isFault);
}
