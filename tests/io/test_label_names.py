import pytest

from transmorph.errors import InputError
from transmorph.io.label_names import read_label_names


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n4,3rd ventricle\n17,Côlon\n",
        "\ufeffMy atlas\r\n\r\nLabel Name;Label Number;Class\r\n 3rd  ventricle ;4.0;x\r\nCôlon;17;\r\n;;\r\n;5;\r\n",
        "Index,Code,Name\n4,A,3rd ventricle\n17,B,Côlon\n",
        "index\tname\tcolor\n4\t3rd ventricle\t#ff0000\n17\tCôlon\t#00ff00\n",
        '4,"3rd ventricle"\n17, Côlon,\n',
        "4 3rd ventricle\n\n17\tCôlon",
        "4 = 3rd ventricle\n17=Côlon",
        "4: 3rd ventricle\n17 - Côlon",
        "4. 3rd ventricle\n17) Côlon",
        "4\t3rd ventricle\t204\t182\t142\t0\n17\t\tCôlon",
        '{"4": "3rd ventricle", "17": "Côlon"}',
        '\ufeff{"name": "Task", "labels": {"3rd ventricle": 4, "Côlon": "17"}}',
        "#No. Label Name: R G B A\n4   3rd ventricle   204 182 142 0\n17  Côlon  220 216 20 0\n",
        '# ITK-SnAP\n    4   255  0  0   1  1  1   "3rd ventricle"\n   17  0 255 0   0.5  1  1    "Côlon"\n',
    ],
)
def test_formats_give_the_same_names(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_label_names(tmp_path / "names") == {4: "3rd ventricle", 17: "Côlon"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,name\n1.5,Liver\n", "line 2 has '1.5'"),
        (b"1,Liver\n1,Spleen\n", "line 2 gives label 1 a second name"),
        (b"1,Kidney,left\n", "Add a header"),
        (b"1\tLiver\t255\t0\t0\n", "Add a header"),
        (b'{"labels": {"tumour": [1, 2]}}', "the key 'tumour' has"),
        (b'{"1": "Liver",}', "line 1"),
        (b"Liver\nSpleen\n", "`id` and `name`"),
        (b"# Empty\n", "names no label"),
        (b"1,C\xf4lon\n", "not UTF-8"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    (tmp_path / "names.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"names\.csv: .*{message}"):
        read_label_names(tmp_path / "names.csv")
