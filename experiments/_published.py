"""The test scores in Tables 2, 3 and 12 of "Generative Proto-Sequence: Sequence-Level
Decision Making for Long-Horizon Reinforcement Learning": one seed each.
"""

from mazes import MAZES

# After 1M or 1.5M moves: one value per maze, in the order of MAZES. Table 12 lacks the last.
_COLUMNS = {
    ("asr", "GPS"):     (1.00, 1.00, 0.96, 0.90, 0.92, 1.00, 1.00, 0.91, 0.36),
    ("asr", "GPS-D"):   (1.00, 1.00, 0.91, 0.76, 0.85, 0.97, 0.99, 0.56, 0.16),
    ("asr", "DQN"):     (0.95, 0.69, 0.85, 0.80, 0.65, 0.80, 0.24, 0.15, 0.11),
    ("asr", "DAR"):     (0.75, 0.61, 0.64, 0.14, 0.15, 0.61, 0.23, 0.12, 0.07),
    ("asr", "TempoRL"): (0.97, 0.84, 0.82, 0.79, 0.63, 0.90, 0.46, 0.20, 0.09),
    ("per", "GPS"):     (0.90, 0.84, 0.72, 0.66, 0.63, 0.81, 0.78, 0.48, 0.48),
    ("per", "GPS-D"):   (1.00, 0.99, 0.93, 0.89, 0.89, 0.98, 1.00, 0.84, 0.79),
    ("per", "DQN"):     (1.00, 1.00, 1.00, 1.00, 1.00, 0.99, 0.98, 0.96, 0.97),
    ("per", "DAR"):     (0.50, 0.74, 0.51, 0.42, 0.63, 0.61, 0.64, 0.45, 0.41),
    ("per", "TempoRL"): (0.74, 0.92, 0.94, 0.95, 0.95, 0.77, 0.94, 0.93, 0.91),
    ("sgf", "GPS"):     (2.90, 6.90, 10.80, 10.75, 13.76, 6.56, 9.60, 6.34, 14.90),
    ("sgf", "GPS-D"):   (2.60, 5.10, 9.20, 9.12, 9.53, 5.42, 7.00, 6.34, 8.66),
    ("sgf", "DAR"):     (3.90, 6.94, 10.09, 11.85, 9.84, 6.76, 8.87, 7.76, 8.33),
    ("sgf", "TempoRL"): (4.68, 11.55, 15.10, 16.22, 15.01, 4.77, 16.89, 13.34, 13.87),
    ("asr", "GPS, 2000 tasks"):     (1.00, 1.00, 0.99, 0.98, 0.95, 1.00, 1.00, 0.09, None),
    ("asr", "GPS-D, 2000 tasks"):   (1.00, 1.00, 0.94, 0.94, 0.82, 1.00, 0.98, 0.05, None),
    ("asr", "DQN, 2000 tasks"):     (1.00, 1.00, 0.94, 0.98, 1.00, 1.00, 0.98, 0.05, None),
    ("asr", "DAR, 2000 tasks"):     (0.81, 0.89, 0.78, 0.16, 0.13, 0.67, 0.75, 0.13, None),
    ("asr", "TempoRL, 2000 tasks"): (1.00, 1.00, 0.91, 0.39, 0.98, 1.00, 1.00, 0.03, None),
}  # fmt: skip

PUBLISHED = {
    (score, method, maze): value
    for (score, method), column in _COLUMNS.items()
    for maze, value in zip(MAZES, column, strict=True)
    if value is not None
}

# The ASR of Table 2 after fewer moves.
_STEPS = {
    ("GPS", 100_000):   (1.00, 0.96, 0.22, 0.03, 0.03, 0.98, 0.14, 0.12, 0.06),
    ("GPS-D", 100_000): (0.99, 0.82, 0.19, 0.01, 0.01, 0.90, 0.10, 0.06, 0.02),
    ("DQN", 100_000):   (0.86, 0.21, 0.09, 0.03, 0.06, 0.40, 0.04, 0.02, 0.03),
    ("GPS", 500_000):   (1.00, 1.00, 0.96, 0.33, 0.74, 1.00, 1.00, 0.45, 0.30),
    ("DQN", 500_000):   (0.95, 0.60, 0.76, 0.63, 0.52, 0.81, 0.14, 0.08, 0.08),
}  # fmt: skip

BY_STEP = {
    (method, step, maze): value
    for (method, step), column in _STEPS.items()
    for maze, value in zip(MAZES, column, strict=True)
}
