"""The best class of each frame, collapsed."""

from harken.decoding.hypothesis import Hypothesis
from harken.sequences import Padded


def ctc_greedy(log_probs: Padded, blank: int) -> list[Hypothesis]:
    scores, classes = (log_probs.with_data(best).to("cpu").rows() for best in log_probs.data.max(-1))
    return [
        # Repeats merge before blanks go, so that a blank keeps a doubled token apart.
        Hypothesis(
            tuple(token for token in path.unique_consecutive().tolist() if token != blank), float(score.sum())
        )
        for score, path in zip(scores, classes, strict=True)
    ]
