// The rows of a table of results: their cells, their order and a filter. The order is that of `rota results --sort`.

const NATURAL = new Intl.Collator("en", { numeric: true, sensitivity: "base" });
const NUMBER = /^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|Infinity)$/i;
const TESTS = {
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  ">": (order) => order > 0,
  ">=": (order) => order >= 0,
};

export const cellsOf = (row, columns) =>
  columns.map(({ source, key }) => {
    const holder = source === "task" ? row : (row[source] ?? {});
    return Object.hasOwn(holder, key) ? holder[key] : null;
  });

// NaN for anything else.
export const numberIn = (value) => (typeof value === "number" ? value : NUMBER.test(value) ? Number(value) : NaN);

const rankOf = (value) => (value === null || value === "" ? 3 : value === "NaN" ? 2 : Number(Number.isNaN(numberIn(value))));

export function compare(one, other) {
  const [a, b] = [numberIn(one), numberIn(other)];
  return Number.isNaN(a) || Number.isNaN(b) ? NATURAL.compare(String(one), String(other)) : (a > b) - (a < b);
}

export function sorted(rows, columns, sort) {
  const names = columns.map(({ name }) => name);
  const direction = names.includes(sort) ? 1 : -1;
  const index = names.indexOf(direction > 0 ? sort : sort.slice(1));
  if (index < 0) return rows;
  return rows.toSorted((a, b) => rankOf(a[index]) - rankOf(b[index]) || direction * compare(a[index], b[index]));
}

// Each word is a comparison with a column, or else a part of any cell.
function termsOf(filter, columns) {
  const words = filter.replace(/\s*([<>!]?=|[<>])\s*/g, "$1").toLowerCase().split(/\s+/).filter(Boolean);
  return words.map((word) => {
    const [, name, sign, wanted] = word.match(/^(.+?)([<>!]?=|[<>])(.*)$/) ?? [];
    return { word, name, sign, wanted, index: columns.findIndex((column) => column.name.toLowerCase() === name) };
  });
}

export const unknownColumn = (filter, columns) => termsOf(filter, columns).find(({ name, index }) => name && index < 0)?.name;

export function matches(filter, columns) {
  const tests = termsOf(filter, columns).map(({ word, sign, wanted, index }) => {
    if (index < 0) return (cells) => cells.some((cell) => cell !== null && String(cell).toLowerCase().includes(word));
    if (!wanted) return () => true; // it is still being typed
    if (sign === "=" || sign === "!=") {
      const choices = [wanted, ...wanted.split(",").filter(Boolean)];
      return (cells) => choices.some((each) => compare(cells[index] ?? "", each) === 0) === (sign === "=");
    }
    return (cells) => rankOf(cells[index]) === rankOf(wanted) && TESTS[sign](compare(cells[index], wanted));
  });
  return (cells) => tests.every((test) => test(cells));
}
