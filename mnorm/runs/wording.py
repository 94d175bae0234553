"""A result in words, as a run prints it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mnorm.runs.results import Result

TRANSDUCTION = {
    True: "transductive (a prediction depends on the other test images)",
    False: "inductive (no test image affects another)",
}


def in_words(result: "Result") -> str:
    """Lines about the sources, classes or groups, then one line that says what was measured."""
    title = {"val": "Validation", "test": "Test"}[result.split]
    accuracy = _accuracy_text(vars(result), result.unit, result.by_group)
    line = " ".join([f"{title} accuracy: {accuracy}; {', '.join(_facts(result))}.", *_verdicts(result)])
    by_source = (f"  {name}: {_accuracy_text(source, 'episode', {})}" for name, source in result.sources.items())
    return "\n".join([*by_source, *_class_lines(result), *_group_lines(result), line])


def _verdicts(result: "Result") -> list[str]:
    loss = f"cross-entropy {result.worst_cross_entropy:,.0f}"
    if result.diverged:
        return [f"The run diverged ({loss}): lower --model.lr."]
    verdicts = []
    if result.failure and result.is_balanced:
        verdicts.append(f"The balanced accuracy is {result.failure}.")
    elif result.failure:
        verdicts.append(f"That is {result.failure}, which scores {result.chance:.2%}.")
    if result.has_huge_loss:
        verdicts.append(f"Training was stable, but the model makes very confident errors ({loss}). Train for longer.")
    return verdicts


def _class_lines(result: "Result") -> list[str]:
    lines, confidence = [], result.confidence
    if None not in (result.balanced_accuracy, result.macro_f1, result.chance):
        auroc = "" if result.auroc is None else f", AUROC {result.auroc:.3f}"
        lines.append(
            f"Balanced accuracy {result.balanced_accuracy:.2%}{_interval_text(result.balanced_interval)}, "
            f"macro-F1 {result.macro_f1:.2%}{auroc}; the largest class has {result.chance:.2%} of the images"
        )
    if confidence:
        lines.append(
            f"Mean confidence {confidence['mean']:.1%}, calibration error {confidence['calibration_error']:.1%}; "
            f"accuracy {confidence['accuracy_by_coverage']['50%']:.1%} on the most confident half of the images"
        )
    return lines


def _group_lines(result: "Result") -> list[str]:
    scores, unit = result.by_group, result.group_unit
    if unit is None:
        return []
    line = f"By {unit}: mean accuracy {scores['accuracy']:.2%}{_interval_text(scores['interval'])}"
    if "voted_accuracy" in scores:
        line += f"; with one prediction per {unit}, accuracy {scores['voted_accuracy']:.2%}"
        line += "" if scores["voted_auroc"] is None else f", AUROC {scores['voted_auroc']:.3f}"
    return [line]


def _facts(result: "Result") -> list[str]:
    protocol, query_mode = result.protocol, result.config.model.get("query_mode", "all")
    facts, sources = [result.config.norm, TRANSDUCTION[result.transductive]], ", ".join(protocol.sources or ())
    if protocol.ways is not None:
        facts.append(f"{protocol.ways}-way {protocol.shots}-shot")
    if query_mode != "all":
        facts.append(f"one {query_mode} at a time")
    if protocol.target is not None:
        facts.append(f"target {protocol.target}" if result.split == "test" else "source domains")
        are_all_others = not result.config.data.get("sources") and "data.target" not in result.trained_with
        if sources and not are_all_others:
            facts.append(f"trained on {sources}")
    elif result.unit == "image":
        facts.append(f"within the training domains {sources}, not an unseen one" if sources else "held-out images")
    if protocol.site_images is not None:
        facts.append(protocol.site_text)
    if protocol.pretraining_saw_test_classes:
        facts.append("pretrained weights may have seen the test classes")
    if result.ranks > 1:
        facts.append(f"trained on {result.ranks} devices")
    if result.stopped_early:
        facts.append(f"stopped early, after {result.steps_trained} of {result.config.max_steps} steps")
    return [*facts, f"weights of step {result.step}"]


def _accuracy_text(score: dict[str, Any], unit: str, by_group: dict[str, Any]) -> str:
    interval = "95% confidence interval" + (f" over {_counted(by_group['n'], by_group['unit'])}" if by_group else "")
    margin = "(no interval" if score["ci95"] is None else f"± {score['ci95']:.2%} ({interval}"
    return f"{score['accuracy']:.2%} {margin}, n = {_counted(score['n'], unit)})"


def _counted(count: int, unit: str) -> str:
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"


def _interval_text(interval: Sequence[float] | None) -> str:
    return f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
