"""Spreadsheets and documents, written here by the libraries and the layouts that real programs use."""

import gzip
import io
import zlib

import odfdo
import openpyxl
import pypdf
import pytest

from gptlab.data import readers
from gptlab.data.readers import DELETED_TEXT, HIDDEN_TEXT, MENUS, OBJECTS, Tally
from gptlab.errors import UserError
from tests.data.office_files import (
    NUMBERING,
    PAGES,
    REPORT_LINES,
    REPORTS,
    e_book,
    item,
    open_document,
    run,
    saved,
    word_document,
)
from tests.data.test_readers import as_zip
from tests.support import read_documents

LINES = ["Crème & brûlée", "The second <line>."]
ESCAPED = ["Cr&#232;me &amp; br&#251;l&#233;e", "The second &lt;line&gt;."]
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def as_docx(lines=ESCAPED):
    body = "".join(
        f"<w:p><w:r><w:t>{line[:3]}</w:t></w:r><w:r><w:t>{line[3:]}</w:t></w:r></w:p>" for line in lines[1:]
    )
    body = f"<w:p><w:r><w:t>{lines[0]}</w:t></w:r></w:p>{body}"
    xml = f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>'
    return as_zip({"[Content_Types].xml": "<Types/>", "word/document.xml": xml})


def as_odt():
    document, last = odfdo.Document("text"), odfdo.Paragraph("The ")
    last.append(odfdo.Link("https://example.com", text="second"))
    last.append(" <line>.")
    document.body.extend([odfdo.Header(1, LINES[0]), last])
    return saved(document)


def as_epub():
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body><p>{}</p></body></html>'
    spine = '<itemref idref="a"/><itemref idref="b"/>'
    items = '<item id="a" href="z%201.xhtml"/><item id="b" href="a.xhtml"/>'
    return as_zip(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfile full-path="B/b.opf"/></container>',
            "B/b.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
            "B/a.xhtml": page.format(ESCAPED[1]),
            "B/z 1.xhtml": page.format(ESCAPED[0].replace("&#232;", "&egrave;")),
        }
    )


def as_pdf(pages=LINES, password=None):
    writer, name = pypdf.PdfWriter(), pypdf.generic.NameObject
    font = {
        "/Type": "/Font",
        "/Subtype": "/Type1",
        "/BaseFont": "/Helvetica",
        "/Encoding": "/WinAnsiEncoding",
    }
    nested = {name(key): name(value) for key, value in font.items()}
    for key in ("/F", "/Font"):
        nested = {name(key): pypdf.generic.DictionaryObject(nested)}
    for text in pages:
        page, content = writer.add_blank_page(300, 300), pypdf.generic.StreamObject()
        content.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode("cp1252") if text else b"")
        page[name("/Resources")] = pypdf.generic.DictionaryObject(nested)
        page.replace_contents(content.flate_encode())
    if password:
        writer.encrypt(password, algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


PAGE = (
    '<!DOCTYPE html><html><head><meta charset="iso-8859-1"><style>p{margin:0}</style></head><body>'
    f"<nav>Home</nav><script>var a;</script><h1>Crème &amp; <b>br</b>ûlée</h1>"
    f"<p>{ESCAPED[1]}</p></body></html>"
)
DOCUMENTS = {
    "docx": as_docx,
    "odt": as_odt,
    "epub": as_epub,
    "pdf": as_pdf,
    "html": lambda: PAGE.encode("latin-1"),
    "rtf": lambda: rb"{\rtf1\ansi{\fonttbl{\f0 Arial;}}\f0 Cr\'e8me & br\u251?l\'e9e\par The second <line>.}",
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content)
        return read_documents(tmp_path / name, **settings)

    return read


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_a_document_gives_its_text_whatever_its_name_or_its_packing(read, kind):
    content = DOCUMENTS[kind]()
    forms = {
        f"a.{kind}": content,
        "a": content,
        f"a.{kind}.gz": gzip.compress(content),
        "a.zip": as_zip({"b": content}),
    }
    for name, packed in forms.items():
        (text,) = read(name, packed)
        assert list(filter(None, text.splitlines())) == LINES, name


def test_markup_stays_in_source_code_and_where_it_is_asked_for(read):
    page = b"<!DOCTYPE html><html><body><p>A page</p></body></html>"
    assert read("a.php", page) == read("a.md", page) == read("a.html", page, format="text") == [page.decode()]
    assert read("a.rtf", rtf := DOCUMENTS["rtf"](), format="text") == [rtf.decode()]


def test_a_page_keeps_its_code_and_the_order_of_its_cells(read):
    page = b"<table><tr><td>Bolt</td><td>1.50</td></tr></table><pre>if a:\n    b |</pre>"
    assert list(filter(None, read("a.html", page)[0].splitlines())) == ["Bolt | 1.50", "if a:", "    b |"]


def test_what_is_skipped_is_listed_by_name_with_its_remedy(tmp_path):
    files = {"scan.pdf": as_pdf([""]), "part.pdf": as_pdf(["Text", ""]), "locked.pdf": as_pdf(password="a")}
    files |= {
        "a.png": b"\x89PNG",
        "b.png": b"\x89PNG",
        "old.doc": b"\xd0\xcf\x11\xe0",
        "README.md": b"# Data",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    tally = Tally()
    assert read_documents(tmp_path, tally) == ["Text\n"]
    told = [line.replace(f"{tmp_path}/", "").replace(f"{tmp_path}\\", "") for line in tally.warnings()]
    for words in (
        ("scan.pdf is a PDF with no text", "OCR"),
        ("part.pdf has no text on page 2", "OCR"),
        ("locked.pdf needs a password", "Save a copy"),
        ("a.png is an image", "The same goes for b.png"),
        ("old.doc", "Save it as docx"),
        ("README.md", "rename it"),
    ):
        assert any(all(word in line for word in words) for line in told), words


def as_xlsx(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                sheet.cell(number, column, value)
    return saved(book)


def as_ods(sheets):
    document = odfdo.Document("spreadsheet")
    document.body.clear()
    for title, rows in sheets.items():
        document.body.append(table := odfdo.Table(title))
        table.set_values(rows)
        table.append_row(odfdo.Row(width=3, repeated=1_000_000))  # as Calc ends a sheet that has a style
    return saved(document)


@pytest.mark.parametrize("write", [as_xlsx, as_ods])
def test_a_spreadsheet_is_a_table_for_each_sheet(read, write):
    first = [
        ["Our texts"],
        [],
        [None, "Id", "Text"],
        [None, 1, "Two\nlines"],
        [],
        [None, 2, "Zoë"],
        [None, "Total", 3],
    ]
    sheets = {"One": first, "Two": [["text"], ["More"]], "test": [["text"], ["Held out"]]}
    assert read("a", write(sheets), tally=(tally := Tally())) == ["Two\nlines", "Zoë", "More"]
    assert list(tally.unused) == ["Id"] and list(tally.splits) == ["test"]


def test_a_hidden_sheet_is_left_out_and_named(read):
    sheets = {"One": [["text"], ["Open"]], "hidden": [["text"], ["Secret"]]}
    assert read("a.xlsx", as_xlsx(sheets), tally=(tally := Tally())) == ["Open"]
    assert "sheet hidden is hidden" in tally.warnings()[0]


@pytest.mark.parametrize("kind", ["docx", "epub", "odt", "xlsx", "ods"])
def test_a_compressed_document_has_an_archives_limits(read, kind, monkeypatch):
    tables = {"xlsx": as_xlsx, "ods": as_ods}
    content = tables[kind]({"One": [["text"], ["A"]]}) if kind in tables else DOCUMENTS[kind]()
    with pytest.raises(UserError, match="damaged or cut short"):
        read("a", content[:-30])
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 50)
    with pytest.raises(UserError, match="more than the limit of"):
        read("a", content)


def test_a_document_that_unpacks_to_more_than_the_limit_is_refused_unread(read):
    with pytest.raises(UserError, match="more than the limit of 67,108,864"):
        read("a.docx", as_docx(["a" * 2**26]))
    bomb = zlib.compress(b" " * 80_000_000)
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(as_pdf(["a"])))
    writer.pages[0]["/Contents"].get_object()._data = bomb
    writer.write(file := io.BytesIO())
    with pytest.raises(UserError, match="more than the limit of"):
        read("a.pdf", file.getvalue())


def lines_of(documents):
    (text,) = documents
    return [line.strip(" |") for line in text.splitlines() if line]


@pytest.mark.parametrize("kind", REPORTS)
def test_a_document_keeps_its_fields_and_footnotes_and_counts_its_hidden_and_deleted_text(read, kind):
    assert lines_of(read(f"a.{kind}", REPORTS[kind], tally=(tally := Tally()))) == REPORT_LINES
    assert tally.skipped == {HIDDEN_TEXT: 2, DELETED_TEXT: 1}
    assert len(tally.warnings()) == 2


def test_words_paragraphs_have_the_numbers_that_it_shows(read):
    heading = '<w:style w:type="paragraph" w:styleId="H">'
    heading += '<w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
    body = f'<w:p><w:pPr><w:pStyle w:val="H"/></w:pPr>{run("x")}</w:p>'
    body += "".join(item("x", depth) for depth in (1, 1, 2, 2, 2, 2, 0, 1)) + item("x", list_id=2) * 2
    lines = lines_of(read("a.docx", word_document(body + item("x", 3), numbering=NUMBERING, styles=heading)))
    labels = ["1.", "1(a)", "1(b)", "I", "II", "III", "IV", "2.", "2(a)", "7.", "8.", "*"]
    assert lines == [f"{label} x" for label in labels]


def test_an_equation_is_written_on_one_line_or_counted(read):
    def part(name, text):
        return f"<m:{name}><m:r><m:t>{text}</m:t></m:r></m:{name}>"

    power = f"<m:sSup>{part('e', 'c')}{part('sup', '2')}</m:sSup>"
    fraction = f"<m:f>{part('num', 'a+b')}<m:den><m:rad><m:deg/>{part('e', '2')}</m:rad></m:den></m:f>"
    word = word_document(
        f"<w:p>{run('So ')}<m:oMath>{power}<m:r><m:t>=</m:t></m:r>{fraction}</m:oMath></w:p>"
    )
    page = (
        "So <math><semantics><mrow><msup><mi>c</mi><mn>2</mn></msup><mo>=</mo><mfrac><mrow><mi>a</mi>"
        "<mo>+</mo><mi>b</mi></mrow><msqrt><mn>2</mn></msqrt></mfrac></mrow>"
        "<annotation>c^2</annotation></semantics></math>"
    )
    math = page.removeprefix("So ").replace("<math>", '<math xmlns="http://www.w3.org/1998/Math/MathML">')
    odt = open_document("text", f'<text:p>So <d:object xmlns:d="urn:drawing">{math}</d:object></text:p>')
    assert (
        read("a.odt", odt) == read("a.docx", word) == read("a.html", page.encode()) == ["So c^2=(a+b)/(√2)\n"]
    )
    rtf = rb"{\rtf1\ansi So {\mmath{\*\moMath{\mr c}}}it is.}"
    assert read("a.rtf", rtf, tally=(tally := Tally())) == ["So it is."]
    assert tally.skipped == {OBJECTS: 1}


@pytest.mark.parametrize("case", PAGES)
def test_a_faulty_page_is_read_whole_as_a_browser_shows_it(read, case):
    page, lines = PAGES[case]
    assert lines_of(read("a.html", page.encode())) == lines


def test_what_a_page_hides_is_left_out_and_counted(read):
    page = b"""<style>.gone, .tab { display: none } .tab.open { display: block }
        @media print { p { display: none } } a:-no-such { display: none }</style><nav>Home</nav>
        <p>Open<span hidden>SECRET</span><span style="DISPLAY:none !important">SECRET</span> <del>SECRET</del>
        <div class="tab open">Tab</div><div class="gone"><p style="display: block">SECRET</div>"""
    assert lines_of(read("a.html", page, tally=(tally := Tally()))) == ["Open", "Tab"]
    assert tally.skipped == {MENUS: 1, HIDDEN_TEXT: 3, DELETED_TEXT: 1}


def test_a_page_keeps_its_lists_and_its_empty_cells(read):
    page = b"<ol start=3><li><p>One<ul><li>Inner</ul><li>Two</ol>"
    page += b"<table><tr><td><p>a<td><td><p>c<tr><td>d</table>"
    (text,) = read("a.html", page)
    assert list(filter(None, text.splitlines())) == ["3. One", "  * Inner", "4. Two", "a | | c", "d"]


def test_a_faulty_e_book_is_read_as_a_browser_shows_it(read):
    page = '<script src="a.js"/><p>AT&T said 1 < 2 &check;<br/><![CDATA[a<b]]></p><p class="gone">SECRET</p>'
    assert read("a.epub", e_book(page)) == ["AT&T said 1 < 2 ✓\na<b\n"]


def test_a_small_document_that_would_take_minutes_or_gigabytes_is_refused(read):
    spaces = open_document("text", '<text:p>a<text:s text:c="3000000000"/></text:p>')
    for content in (word_document("<w:p/>" * 2_000_001), spaces):
        with pytest.raises(UserError, match="more than the limit of"):
            read("a", content)
