"""What is compared with what, and the target of each comparison."""

from typing import NamedTuple

from benchmarks.measuring import Contestant

PROTONET = "miniimagenet_protonet_short.yaml --model.cosine_scale null --data.shots 5"
ANCHORED_PROTONET = "miniimagenet_protonet.yaml --data.train_ways 5 --data.shots 5"
MAML = "omniglot_maml.yaml --model.first_order false --model.filters 64 --data.batch_size 16"
VERSA = "omniglot_versa.yaml"
PACS = "pacs_metanorm.yaml --data.num_workers 8"
SITES = "folder_sites.yaml --dataset generated_sites --data.target ink --data.classes 10"
GLYPHS = "generated_fewshot.yaml --data.image_size 84 --data.classes 25"
GLYPH_DOMAINS = "generated_domains.yaml --data.image_size 84 --data.classes 10 --data.batch_size 6"
SHORT_STEPS, LONG_STEPS = {"steps": 15, "warm_up": 5}, {"steps": 4, "warm_up": 3}


class Comparison(NamedTuple):
    """The ratios are `measured` over `reference`."""

    title: str
    measured: Contestant
    reference: Contestant
    target: str = ""


def _training(work: str, norm: str) -> Contestant:
    steps = LONG_STEPS if work == VERSA else SHORT_STEPS
    return Contestant("ours:training", {"flags": f"{work} --model.norm {norm}", **steps})


def _against_peer(title: str, peer: str, work: str, targets: dict[str, str], if_tuned: str = "") -> list[Comparison]:
    theirs = Contestant(f"peers:{peer}", SHORT_STEPS, tunes_process=False)
    as_shipped = [Comparison(f"{title}, `{norm}`", theirs, _training(work, norm), aim) for norm, aim in targets.items()]
    tuned = theirs._replace(tunes_process=True)
    title = f"{title}, `tbn`, the peer's process tuned too"
    return [*as_shipped, Comparison(title, tuned, _training(work, "tbn"), if_tuned)]


def _against_torch(size: int, target: str, replay: bool = False) -> Comparison:
    ours = Contestant("networks:resnet", {"metanorm": True, "size": size, "replay": replay, **LONG_STEPS})
    torchs = Contestant("networks:resnet", {"metanorm": False, "size": size, **LONG_STEPS})
    title = f"`metanorm_gated`{', replayed' if replay else ''} / torch's `BatchNorm2d`, ResNet-18 at {size} px"
    return Comparison(title, ours, torchs, target)


def _against_norm(title: str, work: str, norm: str, reference: str, target: str) -> Comparison:
    return Comparison(f"`{norm}` / `{reference}`, {title}", _training(work, norm), _training(work, reference), target)


def _tenfold(what: str, flags: str, count: int) -> Comparison:
    large, small = (Contestant("ours:whole_test", {"flags": f"{flags} {n}"}) for n in (10 * count, count))
    return Comparison(f"A test with 10× the {what}, synthetic", large, small, "time ≤ 10, memory flat")


_DEMO = _training("generated_fewshot.yaml", "metanorm_gated")._replace(crowded=True)
GROUPS = {
    "resnet": [_against_torch(224, "≤ 1.2")],
    "replay": [
        _against_torch(224, "≤ 1.2", replay=True),
        Comparison(
            "A step of `pacs_metanorm.yaml`, `cuda_graphs` / eager",
            _training(f"{PACS} --model.cuda_graphs true", "metanorm_gated"),
            _training(PACS, "metanorm_gated"),
            "15 ms on an H100",
        ),
    ],
    "protonet": [
        *_against_peer(
            "EasyFSL / mnorm, ProtoNets", "easyfsl_protonet", PROTONET, {"tbn": "≥ 3.5", "metanorm_gated": ""}, "≥ 2"
        ),
        _against_norm("ProtoNets", PROTONET, "metanorm", "metanorm_gated", ""),
    ],
    "maml": _against_peer(
        "higher / mnorm, second-order MAML", "higher_maml", MAML, {"tbn": "≥ 3", "metanorm_gated": "≥ 2, memory ≥ 0.8"}
    ),
    "versa": [
        Comparison(
            "A VERSA step / its convolutions alone",
            _training(VERSA, "metanorm_gated"),
            Contestant("networks:versa_convolutions", LONG_STEPS),
            "≤ 2, memory ≤ 2",
        )
    ],
    "sites": [_against_norm("a step of `folder_sites.yaml`", SITES, "metanorm_site", "frozen", "≤ 1.15")],
    "crowded": [Comparison("A demo step on busy cores, all threads / one", _DEMO, _DEMO._replace(threads=1), "≤ 1.5")],
    "scaling": [
        _tenfold("images", f"{GLYPH_DOMAINS} --data.images_per_class", 30),
        _tenfold("episodes", f"{GLYPHS} --data.images_per_class 20 --data.test_episodes", 10),
        _tenfold("queries", f"{GLYPHS} --data.images_per_class 305 --data.test_episodes 5 --data.queries", 30),
    ],
}
