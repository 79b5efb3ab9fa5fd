"""Sheets, documents and pages with the features that readers get wrong, in the markup that programs write."""

import datetime
import io

import openpyxl

from tests.data.test_readers import as_zip

# What a cell shows, with its value and its format.
FORMATS = {
    "1.50": (1.5, "0.00"),
    "007": (7, "000"),
    "25.6%": (0.256, "0.0%"),
    "€1,499.00": (1499, "[$€-409]#,##0.00"),
    "-2.68 kg": (-2.675, '0.00" kg"'),
    "1.5M": (1_500_000, '0.0,,"M"'),
    "(1,234)": (-1234, "#,##0;(#,##0)"),
    "5.00 DR": (-5, '0.00" CR";0.00" DR"'),
    "free": (0, '0.00;-0.00;"free"'),
    "high": (120, '[>100]"high";[Red]0'),
    "1.23E+04": (12345, "0.00E+00"),
    "1 1/2": (1.5, "# ?/?"),
    "(555) 123-4567": (5551234567, "(000) 000-0000"),
    "37:30": (1.5625, "[h]:mm"),
    "2:30 PM": (datetime.time(14, 30), "h:mm AM/PM"),
    "Mar-25": (45717, "mmm-yy"),
    "01/03/2025": (datetime.date(2025, 3, 1), "dd/mm/yyyy"),
    "01.03.2025": (45717, "dd.mm.yyyy"),
    "3.50": (3.5, "[$-409]0.00"),
    "-5": (-5, '[>1000]0,"K";0'),
    "-6": (-6, "General;-General"),
    "01:23.45": (0.0009658564814814815, "mm:ss.00"),
    "No. A7": ("A7", '"No. "@'),
    "0.3": (0.1 + 0.2, "General"),
    "42": (42.0, "General"),
    "12345678901234": (12345678901234, "General"),
    "TRUE": (True, "General"),
}


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def workbook(rows, merges=(), hidden=()):
    """A cell is a value, or a value with its format. `hidden` has rows' numbers and columns' letters."""
    book = openpyxl.Workbook()
    for number, row in enumerate(rows, 1):
        for column, cell in enumerate(row, 1):
            value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
            book.active.cell(number, column, value).number_format = number_format
    book.active.column_dimensions["A"].width = 30  # or a wide number would be shown as ###
    for cells in merges:
        book.active.merge_cells(cells)
    for key in hidden:
        (book.active.row_dimensions if isinstance(key, int) else book.active.column_dimensions)[
            key
        ].hidden = True
    return saved(book)


def open_document(kind, body, styles=""):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "text", "table", "style")
    )
    media_type = f"application/vnd.oasis.opendocument.{kind}"
    manifest = (
        '<m:manifest xmlns:m="urn:oasis:names:tc:opendocument:xmlns:manifest:1.0">'
        f'<m:file-entry m:full-path="/" m:media-type="{media_type}"/>'
        '<m:file-entry m:full-path="content.xml" m:media-type="text/xml"/></m:manifest>'
    )
    content = (
        f"<office:document-content {spaces}><office:automatic-styles>{styles}</office:automatic-styles>"
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body></office:document-content>"
    )
    return as_zip({"mimetype": media_type, "META-INF/manifest.xml": manifest, "content.xml": content})


def word_document(body, **parts):
    """`parts` are the contents of `styles`, `numbering` and `footnotes`."""
    formats = "http://schemas.openxmlformats.org"
    spaces = f'xmlns:w="{formats}/wordprocessingml/2006/main" xmlns:m="{formats}/officeDocument/2006/math"'

    def relationships(targets):
        listed = "".join(
            f'<Relationship Id="{kind}" Type="{formats}/officeDocument/2006/relationships/{kind}" '
            f'Target="{target}"/>'
            for kind, target in targets.items()
        )
        return f'<Relationships xmlns="{formats}/package/2006/relationships">{listed}</Relationships>'

    types = (
        f'<Types xmlns="{formats}/package/2006/content-types"><Override PartName="/word/document.xml" '
        'ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/>'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="xml" ContentType="application/xml"/></Types>'
    )
    members = {
        "[Content_Types].xml": types,
        "_rels/.rels": relationships({"officeDocument": "word/document.xml"}),
        "word/_rels/document.xml.rels": relationships({name: f"{name}.xml" for name in parts}),
    }
    for name, xml in {"document": f"<w:body>{body}</w:body>", **parts}.items():
        members[f"word/{name}.xml"] = f"<w:{name} {spaces}>{xml}</w:{name}>"
    return as_zip(members)


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def item(text, depth=0, list_id=1):
    place = f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr>'
    return f"<w:p><w:pPr>{place}</w:pPr>{run(text)}</w:p>"


# The second list starts again, at 7.
NUMBERING = (
    '<w:abstractNum w:abstractNumId="0">'
    + "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/>'
        f'<w:lvlText w:val="{label}"/></w:lvl>'
        for depth, (kind, label) in enumerate(
            [("decimal", "%1."), ("lowerLetter", "%1(%2)"), ("upperRoman", "%3"), ("bullet", "o")]
        )
    )
    + '</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    '<w:num w:numId="2"><w:abstractNumId w:val="0"/>'
    '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>'
)


def e_book(page):
    package = (
        '<package><item id="a" href="a.xhtml"/><item id="b" href="a.css"/><itemref idref="a"/></package>'
    )
    return as_zip(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfile full-path="b.opf"/></container>',
            "b.opf": package,
            "a.css": ".gone { display: none }",
            "a.xhtml": f'<html><head><title/><link href="a.css"/></head><body>{page}</body></html>',
        }
    )


# One text in three formats. It has two hidden pieces that say SECRET, and a deleted one that says STRUCK.
REPORT_LINES = [
    "Open AT&T &lt; text in a field.[1]",
    "It holds 10³ litres 😀",
    "Bolt | 1.50",
    "1. Mix",
    "Wait.",
    "2. Bake",
    "[1] A footnote.",
]
REPORTS = {
    "docx": word_document(
        f"<w:p>{run('Open AT&amp;T &amp;lt; ')}{run('SECRET', '<w:vanish/>')}"
        + run("SECRET", '<w:rStyle w:val="Child"/>')
        + '<w:del w:id="1" w:author="A"><w:r><w:delText>STRUCK</w:delText></w:r></w:del>'
        + run("text ", '<w:vanish w:val="0"/>')
        + f'<w:fldSimple w:instr="MERGEFIELD place">{run("in a field.")}</w:fldSimple>'
        + '<w:r><w:footnoteReference w:id="2"/></w:r></w:p><w:p/>'
        + f"<w:p>{run('It holds 10')}"
        + run("3", '<w:vertAlign w:val="superscript"/>')
        + f"{run(' litres 😀')}</w:p>"
        + f"<w:tbl><w:tr><w:tc><w:p>{run('Bolt')}</w:p></w:tc>"
        + f"<w:tc><w:p>{run('1.50')}</w:p></w:tc></w:tr></w:tbl>"
        + f"{item('Mix')}<w:p>{run('Wait.')}</w:p>{item('Bake')}",
        numbering=NUMBERING,
        styles='<w:style w:type="character" w:styleId="Gone"><w:name w:val="Gone"/><w:rPr><w:vanish/></w:rPr>'
        '</w:style><w:style w:type="character" w:styleId="Child"><w:name w:val="Child"/>'
        '<w:basedOn w:val="Gone"/></w:style>',
        footnotes=f'<w:footnote w:id="2"><w:p>{run("A footnote.")}</w:p></w:footnote>',
    ),
    "odt": open_document(
        "text",
        '<text:tracked-changes><text:changed-region text:id="c"><text:deletion><text:p>STRUCK</text:p>'
        "</text:deletion></text:changed-region></text:tracked-changes>"
        '<text:p>Open AT&amp;T &amp;lt; <text:span text:style-name="Gone">SECRET</text:span>'
        '<text:change text:change-id="c"/>text<text:s/>in a field.<text:note text:note-class="footnote">'
        "<text:note-citation>1</text:note-citation><text:note-body><text:p>A footnote.</text:p>"
        "</text:note-body></text:note></text:p>"
        '<text:section text:name="S" text:display="none"><text:p>SECRET</text:p></text:section>'
        '<text:p>It holds 10<text:span text:style-name="Up">3</text:span> litres 😀</text:p>'
        '<table:table><table:table-column table:number-columns-repeated="2"/><table:table-row>'
        "<table:table-cell><text:p>Bolt</text:p></table:table-cell>"
        "<table:table-cell><text:p>1.50</text:p></table:table-cell></table:table-row></table:table>"
        '<text:list text:style-name="L"><text:list-item><text:p>Mix</text:p></text:list-item></text:list>'
        '<text:p>Wait.</text:p><text:list text:style-name="L" text:continue-numbering="true">'
        "<text:list-item><text:p>Bake</text:p></text:list-item></text:list>",
        '<text:list-style style:name="L"><text:list-level-style-number text:level="1" style:num-format="1" '
        'style:num-suffix="."/></text:list-style>'
        '<style:style style:name="Gone" style:family="text"><style:text-properties text:display="none"/>'
        '</style:style><style:style style:name="Up" style:family="text">'
        '<style:text-properties style:text-position="super 58%"/></style:style>',
    ),
    "rtf": (
        rb"{\rtf1\ansi Open AT&T &lt; {\v SECRET}{\deleted STRUCK}text \v SECRET\'e9\v0 "
        rb'{\field{\*\fldinst{HYPERLINK "https://example.com"}}{\fldrslt{in a field.}}}'
        rb"{\super\chftn{\*\footnote\pard\plain\chftn  A footnote.}}\par "
        rb"It holds 10{\super 3} litres \u-10179?\u-8704?\par "
        rb"\trowd\cellx2000\cellx4000\intbl Bolt\cell 1.50\cell\row\pard 1. Mix\par Wait.\par 2. Bake}"
    ),
}

_PARAGRAPHS = [f"Paragraph {number}." for number in range(1100)]
# Pages that browsers show whole, with their lines.
PAGES = {
    "unclosed": ("".join(f"<font face=Arial>{line}<br>" for line in _PARAGRAPHS), _PARAGRAPHS),
    "picture": (
        f'<p>Before<img src="data:image/png;base64,{"A" * 11_000_000}"><p>After',
        ["Before", "After"],
    ),
    "joined": ("<html><title>A</title><p>One</p></html><html><title>B</title><p>Two</html>", ["One", "Two"]),
    "menu": ("<nav>Home<h1>Title</h1><p>Text", ["Home", "Title", "Text"]),
    "marks": ("<p>AT&T said 1 < 2 &check; &amp;lt; ?a&amp;copy=2", ["AT&T said 1 < 2 ✓ &lt; ?a&copy=2"]),
    "misnested": (
        "<b>One<p>Two</b> too</p><table>Stray<tr><td>Cell</table>",
        ["One", "Two too", "Stray", "Cell"],
    ),
    "comment": (
        "<p>One<!-- <p>No --> two<script>if (a<b) '</p>'</script></body><p>Late",
        ["One two", "Late"],
    ),
}
