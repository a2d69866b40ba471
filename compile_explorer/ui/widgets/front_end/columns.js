// Which of the tree's columns there is room for. Names come first. The widths are those in tree.css, with the gap.

const SWITCH_WIDTH = 60;
const WIDTHS = { signs: 50, error: 78, ceiling: 56, backend: 96, heat: 70, words: 80, compile: 82, size: 78 };
// In order of importance, with the room that each must leave for the names.
const NAME_ROOM = { signs: 0, error: 110, backend: 170, heat: 170, ceiling: 170, words: 230, compile: 260, size: 260 };

/** `wanted` says how many there are of each column; one that would be empty is not wanted. */
function fittingColumns(width, wanted) {
  let room = width - SWITCH_WIDTH;
  return Object.keys(NAME_ROOM).filter((column) => {
    const needed = WIDTHS[column] * wanted[column];
    if (!needed || room - needed < NAME_ROOM[column]) return false;
    room -= needed;
    return true;
  });
}
