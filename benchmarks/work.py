"""What is compared with what."""

from typing import NamedTuple

from benchmarks.measuring import Contestant

PROTONET = "miniimagenet_protonet_short.yaml --model.cosine_scale null --data.shots 5"
PAPERS_PROTONET = "miniimagenet_protonet.yaml"
MAML = "omniglot_maml.yaml --model.first_order false --model.filters 64 --data.batch_size 16"
VERSA = "omniglot_versa.yaml"
PACS = "pacs_metanorm.yaml"
FLOAT32 = "--trainer.precision 32-true"
SITES = "folder_sites.yaml --dataset generated_sites --data.target ink --data.classes 10"
RESNET_SITES = f"{SITES} --model.pretrained timm/resnet18.tv_in1k"
GLYPHS = "generated_fewshot.yaml --data.image_size 84 --data.classes 25"
GLYPH_DOMAINS = "generated_domains.yaml --data.image_size 84 --data.classes 10 --data.batch_size 6"
SHORT_STEPS, LONG_STEPS = {"steps": 15, "warm_up": 5}, {"steps": 4, "warm_up": 3}


class Comparison(NamedTuple):
    """The ratios are `measured` over `reference`."""

    title: str
    measured: Contestant
    reference: Contestant


def _training(work: str, norm: str) -> Contestant:
    steps = LONG_STEPS if work.startswith((VERSA, PACS, PAPERS_PROTONET, SITES)) else SHORT_STEPS
    return Contestant("ours:training", {"flags": f"{work} --model.norm {norm}", **steps})


def _against_peer(title: str, peer: str, work: str, norm: str) -> list[Comparison]:
    """Each at its defaults. Then with mnorm in float32 and the peer's process tuned as the command tunes its own."""
    ours = _training(work, norm)
    theirs = Contestant(f"peers:{peer}", {key: ours.arguments[key] for key in SHORT_STEPS}, tunes_process=False)
    alike = theirs._replace(tunes_process=True), _training(f"{work} {FLOAT32}", norm)
    return [Comparison(title, theirs, ours), Comparison("The same, both in float32 and tuned", *alike)]


def _against_torch(size: int, replay: bool = False) -> Comparison:
    ours = Contestant("networks:resnet", {"metanorm": True, "size": size, "replay": replay, **LONG_STEPS})
    torchs = Contestant("networks:resnet", {"metanorm": False, "size": size, **LONG_STEPS})
    title = f"`metanorm_gated`{', replayed' if replay else ''} / torch's `BatchNorm2d`, ResNet-18 at {size} px"
    return Comparison(title, ours, torchs)


def _against_norm(title: str, work: str, norm: str, reference: str) -> Comparison:
    return Comparison(f"`{norm}` / `{reference}`, {title}", _training(work, norm), _training(work, reference))


def _tenfold(what: str, flags: str, count: int) -> Comparison:
    large, small = (Contestant("ours:whole_test", {"flags": f"{flags} {n}"}) for n in (10 * count, count))
    return Comparison(f"A test with 10× the {what}, synthetic", large, small)


def _tenfold_call(title: str, function: str, **size: int) -> Comparison:
    large = {name: 10 * count for name, count in size.items()}
    name = f"single_calls:{function}"
    return Comparison(title, Contestant(name, large), Contestant(name, size))


_DEMO = _training("generated_fewshot.yaml", "metanorm_gated")._replace(crowded=True)
_PREDICT = Contestant("single_calls:predict_one_image", {}, tunes_process=False)
GROUPS = {
    "resnet": [_against_torch(224)],
    "replay": [
        _against_torch(224, replay=True),
        Comparison(
            "A step of `pacs_metanorm.yaml`, `cuda_graphs` / eager",
            _training(f"{PACS} --data.num_workers 8 --model.cuda_graphs true", "metanorm_gated"),
            _training(f"{PACS} --data.num_workers 8", "metanorm_gated"),
        ),
    ],
    "pacs": _against_peer("A plain timm loop / `pacs_metanorm.yaml`", "timm_loop", PACS, "metanorm_gated"),
    "direct": [_against_norm("ProtoNets on miniImageNet", PAPERS_PROTONET, "metanorm_direct", "metabn")],
    "protonet": _against_peer("EasyFSL / mnorm, ProtoNets", "easyfsl_protonet", PROTONET, "metanorm_gated"),
    "maml": _against_peer("higher / mnorm, second-order MAML", "higher_maml", MAML, "metanorm_gated"),
    "versa": [
        Comparison(
            "A VERSA step / its convolutions alone",
            _training(VERSA, "metanorm_gated"),
            Contestant("networks:versa_convolutions", LONG_STEPS),
        )
    ],
    "sites": [
        _against_norm("the sites preset's step on a ResNet-18", RESNET_SITES, norm, "frozen")
        for norm in ("native", "metanorm_site")
    ],
    "predict": [
        Comparison(
            "`Classifier.predict` on one image / its network's forward pass",
            _PREDICT,
            _PREDICT._replace(arguments={"network_alone": True}),
        ),
        Comparison(
            "The same / timm's ResNet-18 with batch norm",
            _PREDICT,
            _PREDICT._replace(function="single_calls:timms_resnet"),
        ),
    ],
    "growth": [
        _tenfold_call("Drawing site images, among 60,000 / 6,000", "draw_site_images", images=6000),
        _tenfold_call("Reading a table whose file names repeat, 20,000 / 2,000 rows", "read_table", rows=2000),
    ],
    "crowded": [Comparison("A demo step on busy cores, all threads / one", _DEMO, _DEMO._replace(threads=1))],
    "scaling": [
        _tenfold("images", f"{GLYPH_DOMAINS} --data.images_per_class", 30),
        _tenfold("episodes", f"{GLYPHS} --data.images_per_class 20 --data.test_episodes", 10),
        _tenfold("queries", f"{GLYPHS} --data.images_per_class 305 --data.test_episodes 5 --data.queries", 30),
    ],
}
