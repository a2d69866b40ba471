// Finding rows by name, path or class, as Outline.found does in the kernel.

/** Gives a function that tells whether lower-case text finds a row. */
function rowFinder({ names, parents, ranges }, label) {
  const isRange = new Set(ranges); // A row such as "0 … 3" is no part of a path.
  const paths = [""];
  for (let row = 1; row < names.length; row++) {
    const above = paths[parents[row]];
    paths[row] = isRange.has(row) ? above : `${above}${above && "."}${names[row]}`;
  }
  return (row, wanted) => {
    const place = isRange.has(row) ? names[row] : paths[row];
    // The text has to reach the last name, or "layers" would find all that is in the layers.
    const end = place.toLowerCase().slice(-names[row].length - wanted.length);
    return end.includes(wanted) || label(row).toLowerCase().includes(wanted);
  };
}
