"""The papers' own figures, on their full data sets. None of these is a result of this code."""

Figures = dict[str, dict[str, float]]  # row -> score -> value


def _table(keys: str, text: str) -> Figures:
    """Each line has a row's name, two spaces, and its figures."""
    rows = [line.split("  ", 1) for line in text.strip().splitlines()]
    names = keys.split()
    return {row: dict(zip(names, map(float, rest.split()), strict=False)) for row, rest in rows}


_TEXT = "bleu1 bleu2 bleu3 bleu4 meteor rouge_l cider"
GOODNEWS_2 = _table(
    _TEXT,
    """
Show, Attend and Tell  11.537  5.757  2.983  1.711 13.559 20.468 17.317
Att2in2                10.536  5.176  2.716  1.542 12.962 19.934 16.511
Up-Down                10.812  5.201  2.649  1.463 12.546 19.424 15.345
Adaptive                7.916  3.858  1.941  1.083 12.576 19.638 15.928
avg                    13.419   6.53  3.336  1.869 13.752 20.468 17.577
wavg                   11.898  5.857  3.012  1.695 13.645 20.355 17.132
tbb                    12.236  5.817   2.95  1.662  13.53 20.353 16.624
""",
)
GOODNEWS_3 = _table(
    _TEXT,
    """
Show, Attend and Tell, no templates     8.8   3.01   0.97   0.43   2.47   9.06   1.67
Show, Attend and Tell + rand           7.37   2.94   1.34    0.7   3.77  11.15  10.03
Att2in2 + rand                         6.88   2.82   1.35   0.73   3.57  10.84   9.68
Up-Down + rand                         6.92   2.77   1.29   0.67    3.4  10.38   8.94
Adaptive + rand                        5.22   2.11   0.97   0.51   3.28  10.21   8.68
Show, Attend and Tell + ctx            7.63   3.03   1.39   0.73   4.14  11.88  12.15
Att2in2 + ctx                          7.11   2.91   1.39   0.76    3.9  11.58  11.58
Up-Down + ctx                          7.21   2.87   1.34   0.71   3.74  11.06  11.02
Adaptive + ctx                          5.3   2.11   0.98   0.51   3.59  10.94  10.55
BreakingNews, no templates             5.06    1.7    0.6   0.31   1.66   6.38   1.28
avg + ctx                              8.92   3.54    1.6   0.83   4.34   12.1  12.75
wavg + ctx                             7.99   3.22    1.5   0.79   4.21  11.86  12.37
tbb + ctx                              8.32   3.31   1.52    0.8   4.27  12.11   12.7
avg + att                              8.63   3.45   1.57   0.81   4.23  11.72   12.7
wavg + att                              7.7   3.13   1.44   0.74   4.11  11.54  12.53
tbb + att                              8.04   3.23   1.47   0.76   4.17  11.81  12.79
""",
)
GOODNEWS_4 = _table(
    "ne_precision ne_recall ne_partial_precision ne_partial_recall",
    """
Show, Attend and Tell + ctx    8.19    7.1  19.39  17.33
avg + ctx                      8.17   7.23  19.53  17.88
wavg + ctx                      7.8   6.68  19.14  17.08
tbb + ctx                      7.84   6.64   19.6  17.11
avg + att                      9.19   8.21  21.17  19.48
wavg + att                     8.88   7.74  21.11   19.0
tbb + att                      9.09   7.81  21.71  19.19
""",
)

_LADDER = "bleu4 meteor rouge_l cider ne_precision ne_recall"
# Table 3 is on the GoodNews data set, and Table 4 on the Visual News data set.
VISUALNEWS_3 = _table(
    _LADDER,
    """
TextRank                        1.7    7.5   11.6    9.5    1.7    5.1
Show, Attend and Tell + ctx     0.7    4.1   11.9   12.2
tbb + att                       0.8    4.2   11.8   12.8    9.1    7.8
avg + ctx                       0.8    4.3   12.1   12.7    8.2    7.2
Transformer                     5.2    7.9   19.5   48.4   20.8   17.5
+ entity guide                  5.4    7.9   19.7   49.9   21.9   18.4
+ pointer                       5.5    8.0   20.1   51.1   22.4   18.7
+ visual selective              5.7    8.1   20.2   52.5   22.4   18.8
+ position LSTM                 6.0    8.2   20.5   53.7   22.5   18.9
+ tag-cleaning                  6.1    8.3   20.9   55.4   22.9   19.3
""",
)
TELL = "Transform and Tell"
VISUALNEWS_3 |= _table(
    "bleu4 rouge_l cider ne_precision ne_recall", f"{TELL}  6.0 21.4 53.8 22.2 18.7"
)
TELL_MILLIONS = 200  # of parameters, with the face and object streams
VISUALNEWS_4 = _table(
    _LADDER,
    """
TextRank               2.1    8.0   12.0    8.4    4.1    6.1
tbb + att              1.7    4.6   13.2   12.4    4.9    4.8
avg + ctx              2.1    5.2   13.5   13.2    5.3    5.3
Transformer            4.9    7.7   16.8   45.6   18.5   16.1
+ entity guide         5.0    7.9   17.4   46.8   19.2   16.7
+ pointer              5.1    8.0   17.7   48.0   19.3   17.0
+ visual selective     5.1    8.1   17.8   48.6   19.4   17.1
+ position LSTM        5.2    8.2   17.8   49.2   19.4   17.2
+ tag-cleaning         5.3    8.2   17.9   50.5   19.7   17.6
""",
)
VISUALNEWS_2 = "1.0 to 3.7", "0.6 to 2.7"  # CIDEr within an outlet, and across two
VISUALNEWS_5 = {"": 93, "position_lstm": 89, "pointer": 91, "entity_guide": 91}  # millions, without
