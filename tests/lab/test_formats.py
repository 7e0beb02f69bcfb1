import bz2
import gzip
import io
import json
import struct
from hashlib import md5
from urllib.error import URLError

import numpy as np
import pytest

from ef21.common.errors import InputError
from ef21.common.settings.job import Job
from ef21.common.settings.task import TaskSettings
from ef21.lab.data.marks import Hint
from ef21.lab.task import load_shard

CSV = "a,b,label\n1.5,-2,cat\n1200.25,0,dog\n3,4,cat\n"
LIBSVM = "+1 1:0.5 3:-2\n-1\n-1 2:1e-3 4:7\n"
PIXELS = np.arange(6 * 4 * 4, dtype=np.uint8).reshape(6, 4, 4)
LABELS = np.array([2, 0, 1, 1, 0, 2], np.uint8)


def load(path, content=None, **task):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_shard(Job(task=TaskSettings(**task)), path, None, None)


def labels_of(rows):
    return [rows.classes[index] for index in rows.labels]


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


SAME_TABLES = {
    "clean": CSV,
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "tabs": CSV.replace(",", "\t"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "thousands points": "a;b;label\n1,5;-2;cat\n1.200,25;0;dog\n3;4;cat\n",
    "thousands commas": CSV.replace("1200.25", '"1,200.25"'),
    "title": "sep=,\nExport, all, of site 3, March, 2024\n\n" + CSV,
    "title that names the label": "label,species\n" + CSV,
    "empty rows": CSV.replace("\n", "\n,,\n\n"),
    "header's case and spaces": CSV.replace("a,b,label", " A , B ,LABEL"),
    "other order": "label,b,a\ncat,-2,1.5\ndog,0,1200.25\ncat,4,3\n",
    "row numbers": ",a,b,label\n0,1.5,-2,cat\n1,1200.25,0,dog\n2,3,4,cat\n",
    "trailing separators": CSV.replace("\n", ",,\n"),
    "joined files": CSV.replace("3,4", "\ufeffa,b,label\n3,4"),
    "comments": CSV.replace("3,4", '# one, two\n#9,9,eel\n # a, "b, c, d\n3,4'),
    "comment that names the columns": "# columns: a, b, label\n" + CSV,
    "comments under labels": "label,a,b\ncat,1.5,-2\n#dog,9,9\n# x, y, z\ndog,1200.25,0\ncat,3,4\n",
    "accounting": CSV.replace("-2", "(2)").replace("1.5", "150%"),
    "typographic": CSV.replace("-2", "\u22122").replace("1200", "1\u00a0200"),
}


@pytest.mark.parametrize("name", SAME_TABLES)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    shard = load(tmp_path / "t.csv", SAME_TABLES[name])
    rows = shard.train
    assert rows.inputs[:, rows.column_order()].tolist() == [[1.5, -2], [1200.25, 0], [3, 4]]
    assert labels_of(rows) == ["cat", "dog", "cat"]
    assert shard.digest == load(tmp_path / "clean.csv", CSV).digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("3,4", "3,"), "line 4: column 'b' is empty"),
        (CSV.replace("3,4", "3,nan"), "line 4: 'nan' in column 'b' is not a number"),
        (CSV.replace("3,4", "3,1_0"), "line 4: '1_0' in column 'b' is not a number"),
        (CSV.replace("3,4", "3,1e31"), "line 4: .* past the limit"),
        (CSV.replace("3,4", '3,"4,5"'), "line 4: .* decimal mark"),
        (CSV.replace("1.5,", ""), "line 2: expected 3 cells, found 2"),
        (CSV.replace("1.5", "1,5"), "line 2: expected 3 cells, found 4"),
        (CSV.replace("dog", '"dog'), "line 3: .*quote"),
        (CSV.replace("dog", '"dog') + '5,6,dog"\n', "line 3: .*quote"),
        (CSV.replace("dog", "N/A"), "line 3: the label 'N/A' names no class"),
        (CSV.replace("dog", "Cat."), "line 3: 'Cat.' is almost the label 'cat'"),
        (CSV + "1204.75,2,Total\n", "line 5: 'Total' looks like a summary"),
        (",a,label\n0,5,1\n1,6,2\nSum,11,3\n", "line 4: 'Sum' looks like a summary"),
        (CSV.replace("a,b", "a,A"), "line 1: two columns are named 'a'"),
        (CSV.replace("a,b", "a,"), "line 2: .* column without a name"),
        (CSV.replace("label", "kind"), "line 1: no column is named 'label' among 'a', 'b', 'kind'"),
        ("a;label\n1.200;x\n3;y\n", "line 2: '1.200' may have a decimal mark or a thousands"),
        ("a,label\n" + "".join(f"1,{i}.5\n" for i in range(30)), "look like measurements"),
        (CSV.replace("3,4", "#DIV/0!,4"), "line 4: '#DIV/0!' in column 'a' is not a number"),
        ("label,a\nplain,1\n#tag,2\n", "line 3: '#tag' may start a comment or a row"),
        ("label,a,b\n#f00,1,2\n#0f0,1\n", "line 3: expected 3 cells"),
        ("a,b,label\n", "no row follows"),
        ("", "no header"),
        (CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        load(tmp_path / "t.csv", content)


def test_settings_resolve_what_a_table_leaves_open(tmp_path):
    content = "id;a;Kind\nx1;1.200;Aa\nx2;3;aa\n"
    settings = {"label": "kind", "ignore": "ID", "classes": ["Aa", "aa"]}
    for mark, first in [(",", 1200), (".", 1.2)]:
        rows = load(tmp_path / "t.csv", content, decimal=mark, **settings).train
        assert (rows.inputs.tolist(), labels_of(rows)) == ([[first], [3]], ["Aa", "aa"])


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("label,a\n0,1\n#0,2\n1,3\n", ["0", "1"]),
        ("label,a\n#f00,1\n# note\n#0f0,2\n", ["#f00", "#0f0"]),
        ('label,a\nplain,1\n"#tag",2\n', ["plain", "#tag"]),
        ('a,note,label\n1,"two\n# lines",x\n2,,y\n', ["x", "y"]),
    ],
)
def test_a_hash_starts_a_comment_only_where_it_is_no_cell(tmp_path, content, labels):
    assert labels_of(load(tmp_path / "t.csv", content, ignore="note").train) == labels


def test_a_mark_for_all_sites_never_makes_a_number_a_thousand_times_larger(tmp_path):
    def first(content):
        (tmp_path / "t.csv").write_text(content)
        hint = Hint(",", for_all_sites=True)
        return load_shard(Job(), tmp_path / "t.csv", None, None, hint).train.inputs[0, 0]

    for content in ("a;label\n1,250;x\n", "a,label\n1.250,x\n", "a;label\n1.250;x\n0.5;y\n"):
        assert first(content) == 1.25
    for content in ("a;label\n1.250;x\n", "a\tlabel\n1.250\tx\n"):
        with pytest.raises(InputError, match="may have a decimal mark"):
            first(content)
    assert load(tmp_path / "t.csv", "a,label\n1.250,x\n", decimal=",").train.inputs[0, 0] == 1.25


def test_a_decimal_mark_far_down_applies_to_the_rows_above(tmp_path):
    rows = load(tmp_path / "t.csv", "a;label\n" + "1.200;1\n" * 40_000 + "0,5;2,0\n").train
    assert (rows.inputs[0, 0], rows.inputs[-1, 0], rows.classes) == (1200, 0.5, ("1", "2.0"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s", LIBSVM),
        ("s.txt", "\ufeff# title\r\n\r\n" + LIBSVM.replace("\n", " # note\r\n")),
        ("s.svm", LIBSVM.replace("+1 ", "1.0 qid:7 ").replace("-1 ", "-1\tqid:8\t")),
        ("s.gz", gzip.compress(LIBSVM.encode(), mtime=0)),
        ("s.bz2", bz2.compress(LIBSVM.encode())),
    ],
    ids=lambda value: value if len(value) < 6 else "",
)
def test_libsvm_stays_sparse_under_its_own_indices(tmp_path, name, content):
    rows = load(tmp_path / name, content).train
    expected = np.float32([[0, 0.5, 0, -2, 0], [0] * 5, [0, 0, 1e-3, 0, 7]])
    assert np.array_equal(rows.inputs.toarray(), expected)
    assert (labels_of(rows), rows.uses_index_zero) == (["1", "-1", "-1"], False)


@pytest.mark.parametrize(
    "row", ["1 3:1 2:1", "1 2:0,5", "cat 1:1", "1 4", "1 1:nan", "1 99999999999:1", "1 -1:1", "2:1"]
)
def test_a_broken_libsvm_row_is_found(tmp_path, monkeypatch, row):
    monkeypatch.setattr("ef21.lab.data.libsvm._BLOCK_CHARACTERS", 100)
    with pytest.raises(InputError, match=f"line 31: '{row}' is not a LIBSVM row"):
        load(tmp_path / "s", f"{LIBSVM * 10}{row}\n{LIBSVM}")


def test_a_test_file_must_match_its_training_file(tmp_path):
    load(tmp_path / "train", "a,label\n1,(1)\n2,1\n")
    for content, message in [("b,label\n1,1\n", "lacks"), ("a,label\n1,0\n2,1\n", "'-1', '1' and")]:
        (tmp_path / "test").write_text(content)
        with pytest.raises(InputError, match=message):
            load_shard(Job(), tmp_path / "train", tmp_path / "test", None)


def test_a_real_libsvm_set(shared):
    rows = load(shared / "data/libsvm/w8a.bz2").train
    assert rows.inputs.shape == (49_749, 301)
    assert (np.diff(rows.inputs.indptr) == 0).sum() == 4203


def test_an_idx_folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(LABELS))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(PIXELS[:2]))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(LABELS[:2]))
    shard = load(tmp_path)
    assert np.array_equal(shard.train.inputs[:, 0], PIXELS)
    assert (labels_of(shard.train), labels_of(shard.test)) == (list("201102"), ["2", "0"])
    with pytest.raises(InputError, match="holds 31 values, but its header says 32"):
        load(tmp_path / "t10k-images-idx3-ubyte", idx(PIXELS[:2])[:-1])
    with pytest.raises(InputError, match=r"cannot read .*ubyte\.gz"):
        load(tmp_path / "train-images-idx3-ubyte.gz", gzip.compress(idx(PIXELS))[:-12])


def test_cifar_batches(tmp_path):
    for label, name in enumerate(["data_batch_1", "data_batch_2", "test_batch"]):
        planes = bytes([10]) * 1024 + bytes([20]) * 1024 + bytes(range(32)) * 32
        (tmp_path / f"{name}.bin").write_bytes(bytes([label]) + planes)
    shard = load(tmp_path)
    assert shard.train.inputs[1, :, 3, 5].tolist() == [10, 20, 5]
    assert (labels_of(shard.train), labels_of(shard.test)) == (["0", "1"], ["2"])
    with pytest.raises(InputError, match="not a whole CIFAR-10 batch"):
        load(tmp_path / "test_batch.bin", bytes(3074))


def test_npz_takes_channels_last_images_and_a_test_set(tmp_path):
    images = np.arange(6 * 5 * 5 * 3).reshape(6, 5, 5, 3)
    arrays = {"x_train": images, "y_train": LABELS[:, None], "X_test": images[:1], "y_test": ["z"]}
    np.savez(tmp_path / "d.npz", **arrays)
    shard = load(tmp_path / "d.npz")
    assert np.array_equal(shard.train.inputs[4, 2], images[4, :, :, 2])
    assert shard.facts.classes == ("0", "1", "2", "z")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 2)), "y": np.array([1, None])}, "Python objects"),
        ({"x": np.array([[1], [np.nan]]), "y": [0, 1]}, "row 2: a value is missing"),
        ({"x": np.ones((2, 2)), "y": [0, np.nan]}, "the label 'nan'"),
        ({"x": np.ones((2, 2)), "y": [0, 1, 1]}, "2 examples but labels of shape"),
        ({"x": np.ones((2, 2))}, "has no labels"),
        ({"rows": np.ones((2, 2))}, "holds the arrays 'rows'"),
    ],
)
def test_a_broken_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "d.npz")


@pytest.mark.parametrize("name", ["d.npz", "d.csv.gz", "d.xz", "d.bin", "d.xlsx", "d", "d.svm"])
def test_noise_is_refused_in_any_format(tmp_path, name):
    with pytest.raises(InputError, match=name):
        load(tmp_path / name, np.random.default_rng(0).bytes(500))


def test_a_public_set_is_fetched_once(tmp_path, monkeypatch):
    arff = b"@relation r\n@attribute a numeric\n@attribute class {no,yes}\n@data\n"
    arff += b"1,no\n2,yes\n" * 5
    flags = {"is_ignore": "false", "is_row_identifier": "false", "number_of_missing_values": "0"}
    features = [
        {"index": "0", "name": "a", "data_type": "numeric", "is_target": "false"} | flags,
        {"index": "1", "name": "class", "data_type": "nominal", "is_target": "true"} | flags,
    ]
    description = {"id": "7", "name": "r", "version": "1", "status": "active", "format": "ARFF"}
    description |= {"description": "", "file_id": "7", "url": "https://openml.invalid/r.arff"}
    description |= {"md5_checksum": md5(arff).hexdigest()}
    answers = {
        "/list/": {"data": {"dataset": [{"did": 7, "version": 1}]}},
        "/features/": {"data_features": {"feature": features}},
        "/qualities/": {"data_qualities": {"quality": []}},
        "/json/data/7": {"data_set_description": description},
    }

    def answer(request):
        if not answers:
            raise URLError("no network")
        found = [json.dumps(v).encode() for k, v in answers.items() if k in request.full_url]
        response = io.BytesIO(found[0] if found else arff)
        response.info = dict
        return response

    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    monkeypatch.setattr("sklearn.datasets._openml.urlopen", answer)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    fetched = load("openml:r")
    assert (fetched.samples, len(fetched.test), fetched.facts.classes) == (8, 2, ("no", "yes"))
    answers.clear()
    assert load("openml:r").digest == fetched.digest
    with pytest.raises(InputError, match=r"cannot fetch openml:other: .*no network"):
        load("openml:other")
