import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from mmidax import analysis
from mmidax.errors import InputError

TREE = "label,parent,height\nroot,,2\nn,root,1\na,n,0\nb,n,0\nc,root,0\n"


def labelled(**columns):
    return AnnData(obs=pd.DataFrame(columns).rename(index=str))


def merged(labels, taxonomy, n):
    table = analysis.merge_taxonomy(labelled(y=labels), taxonomy, reference_key="y", n_classes=n)
    return table.set_index("label")["merged"][list(labels)].tolist()


def test_mutual_information_matches_scikit_learn():
    rng = np.random.default_rng(0)
    ours = rng.integers(4, size=300)
    theirs = np.where(rng.random(300) < 0.8, ours // 2, rng.integers(3, size=300))
    table = analysis.mutual_information(labelled(mmidax_type=ours, y=theirs), "y")
    assert len(table) == 12
    for row in table.itertuples():
        a, b = ours == int(row.type), theirs == int(row.reference)
        expected = normalized_mutual_info_score(a, b) if np.corrcoef(a, b)[0, 1] > 0 else 0
        assert row.mutual_information == pytest.approx(expected)
        assert row.n_cells == (a & b).sum()


def test_scores_leave_out_unlabelled_cells():
    cells = labelled(mmidax_type=[*"aabbab", None], y=[*"xxyy", None, "Unknown", "x"])
    scores = analysis.reference_scores(cells, "y").iloc[0]
    assert scores[["n_cells", "ari", "ami"]].tolist() == pytest.approx([4, 1, 1])


@pytest.mark.parametrize("n_classes", [1, 2, 7, 20])
def test_merging_matches_cutting_the_tree_in_scipy(n_classes):
    linkage = hierarchy.linkage(np.random.default_rng(0).normal(size=(20, 3)), "average")
    parents = {int(child): f"n{20 + i}" for i, row in enumerate(linkage) for child in row[:2]}
    tree = pd.DataFrame(
        {
            "label": [f"n{i}" for i in range(39)],
            "parent": [parents.get(i) for i in range(39)],
            "height": [0] * 20 + list(linkage[:, 2]),
        }
    )
    classes = merged(tree["label"][:20], tree.sample(frac=1, random_state=0), n_classes)
    assert adjusted_rand_score(classes, hierarchy.cut_tree(linkage, n_classes).ravel()) == 1


@pytest.mark.parametrize(
    "text",
    [
        TREE,
        "\ufeff" + TREE.replace(",", ";").replace(";1", ";1,5").replace("\n", "\r\n") + ";;\r\n",
    ],
)
def test_a_taxonomy_file_as_people_save_it(tmp_path, text):
    (tmp_path / "tree.csv").write_bytes(text.encode())
    assert merged(["a", "b", "c", "new"], tmp_path / "tree.csv", 3) == ["n", "n", "c", "new"]
    assert merged(["b", "c"], tmp_path / "tree.csv", 2) == ["b", "c"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("height", "depth", "columns"),
        ("n,root,1", "n,root,high", "no numeric height"),
        ("c,root", "c,rot", "parent that has no row"),
        ("c,root", "b,root", "repeats"),
        ("root,,", "root,n,", "loop"),
        ("b,n", "B,n", "No label"),
    ],
)
def test_a_broken_taxonomy_is_refused(tmp_path, old, new, message):
    (tmp_path / "tree.csv").write_text(TREE.replace(old, new))
    with pytest.raises(InputError, match=message):
        merged(["b"], tmp_path / "tree.csv", 1)


def test_the_allen_taxonomy_gives_any_number_of_classes(shared):
    path = shared / "data" / "allen_taxonomy_2018.csv"
    leaves = pd.read_csv(path).dropna(subset="leaf")["label"]
    for n_classes in (2, 40, 92, 133):
        assert len(set(merged(leaves, path, n_classes))) == n_classes
