import pytest

from hf_lowbit_cli.evaluate.references import read_references

TEXTS = {"a": "one, two", "b": 'she said "no"'}
TABLES = {
    "tabs": ("transcripts.tsv", 'id\tseconds\ttext\na\t1.5\tone, two\nb\t2\tshe said "no"\n'),
    "audio folder": ("metadata.csv", 'file_name,transcription\na.wav,"one, two"\nmore/b.FLAC,"she said ""no"""'),
    "line break": ("transcripts.CSV", 'id,text\na,"one,\r\n\r\ntwo",\nb,"she said ""no"""'),
    "spreadsheet": (
        "transcripts.csv",
        '\ufeffMy clips\r\n\r\nText;File Name;\r\none, two;a;\r\n;;\r\nshe said "no";more\\b;\r\n',
    ),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a.wav", "more/b.FLAC", "._a.wav"):
        (tmp_path / name).touch()
    return tmp_path


def texts(folder):
    return {clip.stem: text for clip, text in read_references(folder).items()}


@pytest.mark.parametrize(("name", "table"), TABLES.values(), ids=TABLES)
def test_tables(folder, name, table):
    (folder / name).write_bytes(table.encode())
    assert texts(folder) == TEXTS


def test_a_text_file_beside_each_clip(folder):
    (folder / "a.txt").write_text("one,\ntwo\n")
    with pytest.raises(ValueError, match=r"b\.FLAC has no transcript; add b\.txt"):
        texts(folder)
    (folder / "more/b.txt").write_text(TEXTS["b"], encoding="utf-16")
    assert texts(folder) == TEXTS


def test_an_unquoted_text_may_open_with_a_quotation_mark(folder):
    (folder / "transcripts.tsv").write_text('id\ttext\na\t"no," she said\nb\t"and so\n')
    assert texts(folder) == {"a": '"no," she said', "b": '"and so'}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a,one\nb,two", "needs a header"),
        ("id,text\na,one, two\nb,three", "line 2: 3 fields under a header of 2"),
        ("id,text\na,one\nb,two\nc,three", "line 4: no audio files are named 'c'"),
        ("id,text\na,one\nb,two\na,three", "line 4: 'a' already has another text"),
        ("id,text,note\na.wav,Well, the cat sat,\nb,two,", "line 2: 4 fields under a header of 3"),
        ('id,text\na,"one\nmore"\nc,three', "line 4: no audio files are named 'c'"),
        ("id,text\na,one", r"b\.FLAC has no transcript"),
    ],
)
def test_a_table_that_does_not_fit_its_folder_is_refused(folder, table, message):
    (folder / "transcripts.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        texts(folder)


def test_names_match_however_the_system_spells_them(tmp_path):
    (clip := tmp_path / "cafe\u0301.WAV").touch()
    clip.with_suffix(".TXT").write_text("beside")
    assert read_references(tmp_path) == {clip: "beside"}
    (tmp_path / "transcripts.csv").write_text("id,text\ncaf\xe9,listed\n", encoding="utf-8")
    assert read_references(tmp_path) == {clip: "listed"}
