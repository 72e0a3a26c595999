"""The columns of a readings table, which has one row for each reading."""

ROW_COLUMN = 0  # in pixels
COL_COLUMN = 1
VALUE_COLUMN = 2  # gray or dB, as the engine's converter produces it
COORDINATE_COLUMNS = slice(ROW_COLUMN, COL_COLUMN + 1)
COLUMN_COUNT = 3
