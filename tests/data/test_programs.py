"""The readers beside programs that share no code with them: LibreOffice, and a second parser of HTML5."""

import io
import re
import shutil
import subprocess
import unicodedata

import pypdf
import pytest
import tinyhtml5

from gptlab.data.readers import Stream, Tally, office
from tests.data.office_files import FORMATS, PAGES, REPORTS, workbook
from tests.support import read_documents

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libreoffice")]

# LibreOffice drops the sign of the first, and shows the second as 1.
CELLS = [cell for shown, cell in FORMATS.items() if shown not in ("-5", "TRUE")]
SHEETS = {
    "formats": workbook([["text"], *([cell] for cell in CELLS)]),
    "hidden": workbook([["a", "b", "c"], ["SECRET", 1, 2], ["Why?", "SECRET", "So."]], hidden=[2, "B"]),
}
UNPRINTED = {
    "merged": workbook([["a", "b"], ["Why?", "So."], ["How?"]], ["B2:B3"]),
    "formulas": workbook([['="Guten "&"Tag"', ("=1/4", "0%")], ['=""', "=2+2"]]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With each file, the PDF that LibreOffice prints of it, and each sheet as LibreOffice saves it."""
    if not (soffice := shutil.which("soffice")):
        pytest.skip("LibreOffice is not on PATH")
    folder = tmp_path_factory.mktemp("libreoffice")
    sheets = {f"{name}.xlsx": content for name, content in (SHEETS | UNPRINTED).items()}
    files = sheets | {f"{kind}.{kind}": content for kind, content in REPORTS.items()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    command = [
        soffice,
        f"-env:UserInstallation={(folder / 'profile').as_uri()}",
        "--headless",
        "--convert-to",
    ]
    for target, names in (("pdf", files), ("ods", sheets)):
        subprocess.run([*command, target, *names], cwd=folder, check=True, capture_output=True)
    return folder


def printed(path):
    return "\n".join(page.extract_text() for page in pypdf.PdfReader(path.with_suffix(".pdf")).pages)


def cells_of(path):
    stream = Stream(path.name, content := path.read_bytes(), io.BytesIO(content))
    return [cells for _, rows in office.sheets(stream, path.suffix[1:], Tally()) for _, cells in rows]


@pytest.mark.parametrize("name", SHEETS)
def test_a_sheet_gives_what_libreoffice_prints(folder, name):
    rows = cells_of(folder / f"{name}.xlsx")
    assert [" ".join(cells).split() for cells in rows] == [
        line.split() for line in printed(folder / name).splitlines()
    ]
    assert cells_of(folder / f"{name}.ods") == rows


def test_merges_are_read_alike_once_libreoffice_has_saved_them(folder):
    filled = [["a", "b"], ["Why?", "So."], ["How?", "So."]]
    assert cells_of(folder / "merged.ods") == cells_of(folder / "merged.xlsx") == filled


def test_formulas_are_read_once_they_have_been_opened_and_saved(folder):
    assert cells_of(folder / "formulas.ods") == [["Guten Tag", "25%"], ["", "4"]]


@pytest.mark.parametrize("kind", REPORTS)
def test_a_document_gives_what_libreoffice_prints(folder, kind):
    def letters_and_digits(text):
        return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFKC", text))

    (text,) = read_documents(folder / f"{kind}.{kind}")
    shown = printed(folder / kind).replace("STRUCK", "")  # which it prints with a line through it
    assert letters_and_digits(text) == letters_and_digits(shown)


@pytest.mark.parametrize("case", PAGES)
def test_a_page_gives_the_text_that_another_parser_finds(tmp_path, case):
    page, _ = PAGES[case]
    (tmp_path / "a.html").write_text(page, encoding="utf-8")
    body = tinyhtml5.parse(page, namespace_html_elements=False).find("body")
    for element in body.iter():
        if element.tag in ("script", "title") or not isinstance(element.tag, str):  # the last are comments
            element.text = ""
    (text,) = read_documents(tmp_path / "a.html")
    assert "".join(text.split()) == "".join("".join(body.itertext()).split())
