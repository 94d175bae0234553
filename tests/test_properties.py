"""What must hold for any data and any queries. Hypothesis draws the cases, the same ones each time."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mnorm
from data_modules import FolderClasses, FolderDomains
from mnorm.norms import NORMS
from mnorm.testing.networks import as_if_trained, perturbed
from tests.data_modules import trees

quick = settings(max_examples=15, derandomize=True, database=None, deadline=None)
# The first letter keeps a name from being a number, a hidden folder, or a word such as `test`.
# A table's cells lose repeated spaces, so there are none.
names = st.text("abcé9 -", max_size=5).map(lambda text: " ".join(f"x{text}x".split()))
several_names = st.lists(names, min_size=2, max_size=3, unique_by=lambda name: name.replace("-", "").replace(" ", ""))
INDUCTIVE = ["none", "cbn", "frozen", "ln", "in", "gn", "metabn", "instcal"]
INDUCTIVE += [name for name in NORMS if name.startswith(("tasknorm", "metanorm"))]


def write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]), encoding="utf-8")
    return str(path)


@quick
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=8, max_size=12), st.integers(0, 99))
def test_no_group_crosses_a_split(labels_by_patient, split_seed):
    labels_by_patient += [[0], [1]] * 4  # so that each split can have each class
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for patient, labels in enumerate(labels_by_patient):
            for label in labels:
                name = f"{len(rows)}.png"
                trees.save(Path(folder, name), name)
                rows.append((name, f"class {label}", f"p{patient}"))
        table = write_table(Path(folder, "images.csv"), "path,label,patient_id", rows)
        data = FolderClasses(table, image_size=8, split_seed=split_seed)
        paths, splits = data.relative_paths(), data.contents.splits

    patient_of = {name: patient for name, _, patient in rows}
    patients = [{patient_of[Path(paths[image]).name] for image in images} for images in splits.values()]
    assert all(patients)
    assert sum(map(len, patients)) == len(set.union(*patients)) == len(labels_by_patient)
    assert sum(map(len, splits.values())) == len(rows)


@quick
@given(several_names, several_names, st.randoms())
def test_folders_and_a_table_give_the_same_index(domains, classes, random):
    domains = [f"site {name}" for name in domains]
    with tempfile.TemporaryDirectory() as folder:
        root, rows = Path(folder, "images"), []
        for domain in domains:
            for label in classes:
                for number in range(random.randint(1, 3)):
                    name = f"{domain}/{label}/{number}.png"
                    trees.save(root / name, name)
                    rows.append((f"images/{name}", label, domain))
        random.shuffle(rows)
        table = write_table(Path(folder, "images.csv"), "path,label,domain", rows)
        indices = [FolderDomains(source, image_size=8, target=domains[0]).scanned for source in (str(root), table)]

    expected = {(Path(path).parts[1:], label, domain) for path, label, domain in rows}
    for index in indices:
        images = zip(index.sources, index.labels, index.domains, strict=True)
        found = {(Path(path).parts[-3:], index.class_names[c], index.domain_names[d]) for path, c, d in images}
        assert found == expected
    assert indices[0].labels.tolist() == indices[1].labels.tolist()
    assert indices[0].domains.tolist() == indices[1].domains.tolist()


@settings(quick, max_examples=60)
@given(st.sampled_from(INDUCTIVE), st.integers(2, 5), st.integers(1, 5), st.floats(0.01, 100), st.integers(0, 999))
@torch.no_grad()
def test_an_inductive_norms_answer_never_depends_on_the_other_queries(norm, shots, others, scale, seed):
    torch.manual_seed(seed)
    original = nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 2), nn.BatchNorm2d(4), nn.ReLU())
    network = mnorm.convert(as_if_trained(original), norm).double().eval()
    support, query = torch.randn(shots, 4, 5, 5).double(), torch.randn(1, 4, 5, 5).double()
    network.support(support)  # some hypernetworks take their size from the first input
    task = perturbed(network, 0.05).support(support)

    company = scale * torch.randn(others, 4, 5, 5).double()
    in_company = network.query(torch.cat([company, query]), task).features[-1:]
    assert_close(in_company, network.query(query, task).features)
