"""What is compared with what, and the target of each comparison."""

from typing import NamedTuple

from benchmarks.measuring import Contestant

PROTONET = "miniimagenet_protonet.yaml --data.train_ways 5 --data.shots 5"
MAML = "omniglot_maml.yaml --model.first_order false --model.filters 64 --data.batch_size 16"
PACS = "pacs_metanorm.yaml --data.image_size 224"
GLYPHS = "generated_fewshot.yaml --data.image_size 84 --data.classes 25"
GLYPH_DOMAINS = "generated_domains.yaml --data.image_size 84 --data.classes 10 --data.batch_size 6"
SHORT_STEPS, LONG_STEPS = {"steps": 15, "warm_up": 5}, {"steps": 3, "warm_up": 2}


class Comparison(NamedTuple):
    """The ratios are `measured` over `reference`."""

    title: str
    measured: Contestant
    reference: Contestant
    target: str = ""


def _training(work: str, norm: str) -> Contestant:
    steps = LONG_STEPS if work == PACS else SHORT_STEPS
    return Contestant("ours:training", {"flags": f"{work} --model.norm {norm}", **steps})


def _against_peer(title: str, peer: str, work: str, target: str) -> list[Comparison]:
    theirs, ours = Contestant(f"peers:{peer}", SHORT_STEPS), _training(work, "tbn")
    theirs_plain, ours_plain = theirs._replace(tunes_allocator=False), ours._replace(tunes_allocator=False)
    return [
        Comparison(f"{title}, each as shipped", theirs_plain, ours, target),
        Comparison(f"{title}, both with allocator tuning", theirs, ours),
        Comparison(f"{title}, neither with allocator tuning", theirs_plain, ours_plain),
    ]


def _against_norm(title: str, work: str, norm: str, reference: str, target: str) -> Comparison:
    return Comparison(f"`{norm}` / `{reference}`, {title}", _training(work, norm), _training(work, reference), target)


def _tenfold(what: str, flags: str, count: int) -> Comparison:
    large, small = (Contestant("ours:whole_test", {"flags": f"{flags} {n}"}) for n in (10 * count, count))
    return Comparison(f"A test with 10× the {what}, synthetic", large, small, "time ≤ 10, memory flat")


GROUPS = {
    "protonet": _against_peer("EasyFSL / mnorm, ProtoNets", "easyfsl_protonet", PROTONET, "≥ 3"),
    "maml": _against_peer("higher / mnorm, second-order MAML", "higher_maml", MAML, "≥ 2"),
    "norms": [
        _against_norm("ProtoNets", PROTONET, "metanorm", "metabn", "≤ 1.3"),
        _against_norm("ProtoNets", PROTONET, "tasknorm_i", "metabn", "≤ 1.15"),
    ],
    "pacs": [_against_norm("ResNet-18 at 224 px", PACS, "metanorm", "cbn", "both ≤ 1.25")],
    "scaling": [
        _tenfold("images", f"{GLYPH_DOMAINS} --data.images_per_class", 30),
        _tenfold("episodes", f"{GLYPHS} --data.images_per_class 20 --data.test_episodes", 10),
        _tenfold("queries", f"{GLYPHS} --data.images_per_class 305 --data.test_episodes 5 --data.queries", 30),
    ],
}
