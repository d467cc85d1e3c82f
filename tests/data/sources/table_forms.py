"""One table, in the forms that people, Windows and spreadsheets give it."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa

random = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "town": random.choice(["Oslo", "Bø, upper", "O'Neil", "#3 pier"], 40),
        "price": random.uniform(100, 9000, 40).round(2),
        "sold": pd.Timestamp("2021-01-20") + pd.to_timedelta(random.integers(0, 300, 40), "D"),
        "share": (random.integers(1000, 9000, 40) * 2 + 1) / 1000 - 9,
        "y": random.normal(size=40).round(2),
    }
)
FRAME.loc[3, "price"] = FRAME.loc[5, "town"] = FRAME.loc[7, "sold"] = None


def text_of(frame=FRAME, **keywords):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **keywords})


CLEAN = text_of()
HEADER, *LINES = CLEAN.splitlines(keepends=True)


def with_line(line, place=10):
    """Return the table with one more line, whose number is ``place + 2``."""
    return "".join([HEADER, *LINES[:place], line + "\n", *LINES[place:]])


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(**members):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in members.items():
                archive.writestr(name, text)

    return written(write)


def workbook(corner=(1, 1), above=(), **others):
    book = openpyxl.Workbook()
    rows = [*above, list(FRAME), *FRAME.astype(object).where(FRAME.notna(), None).values.tolist()]
    for i, row in enumerate(rows):
        for j, value in enumerate(row):
            book.active.cell(corner[0] + i, corner[1] + j, value)
    for name, own in others.items():
        sheet = book.create_sheet(name, 0)
        for row in own:
            sheet.append(row)
    return written(book.save)


PRICES = FRAME["price"].map("{:,.2f}".format, na_action="ignore")
SAME = {
    "clean": CLEAN,
    "semicolons": text_of(sep=";"),
    "tabs": text_of(sep="\t"),
    "bars": text_of(sep="|"),
    "spaces as separators": text_of(sep=" "),
    "aligned by spaces": text_of(sep="~", na_rep="NA", quoting=csv.QUOTE_ALL).replace("~", "   "),
    "colons": text_of(sep=":"),
    "sep line": "sep=;\n" + text_of(sep=";"),
    "sep line after a mark": "\ufeffsep=,\r\n" + CLEAN,
    "Windows": text_of(lineterminator="\r\n"),
    "old Mac": text_of(lineterminator="\r"),
    "doubled returns": text_of(lineterminator="\r\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 9),
    "no last line end": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + text_of(quoting=csv.QUOTE_ALL),
    "UTF-16": text_of(sep="\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "single quotes": text_of(quoting=csv.QUOTE_ALL, quotechar="'"),
    "spaces around cells": text_of(sep=";").replace(";", " ; "),
    "a space before quotes": text_of(sep=";", quoting=csv.QUOTE_ALL).replace(";", ", "),
    "a quote inside a cell": text_of(sep="\t").replace("Oslo", '"Os"lo'),
    "blank lines": "\n\n" + with_line("  ") + "\n\n",
    "title": "Sales of 2021; y by town\n\n" + CLEAN,
    "padded title": "Sales,,,,\n,,,,\n" + CLEAN,
    "comments above": "# Exported: today\n# Target: y\n" + CLEAN,
    "a title that names the target": "Target,y\n" + CLEAN,
    "group names above": "Details,Values,,,\n" + CLEAN,
    "a title as wide as the table": "Report,2021,Q1,draft,final\n" + CLEAN,
    "group names over every column": "Place,Sale,Sale,Sale,Target\n" + CLEAN,
    "text guarded from Excel": text_of(FRAME.assign(town='="' + FRAME["town"] + '"')),
    "code fence": f"```csv\n{CLEAN}```\n",
    "footer": CLEAN + "\n(40 rows)\n",
    "header again": with_line("\ufeff" + HEADER.strip()),
    "separator after each line": CLEAN.replace("\n", ",\n"),
    "separator after each row": HEADER + "".join(LINES).replace("\n", ",\n"),
    "separator after the header": CLEAN.replace("\n", ",\n", 1),
    "index": text_of(index=True),
    "other order": text_of(FRAME.iloc[:, ::-1]),
    "capitals": HEADER.upper() + "".join(LINES),
    "NA": text_of(na_rep="NA"),
    "decimal commas": text_of(sep=";", decimal=","),
    "quoted decimal commas": text_of(decimal=","),
    "thousands": text_of(FRAME.assign(price=PRICES)),
    "day first": text_of(date_format="%d.%m.%Y"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of UTF-16": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(**{"t.csv": CLEAN, "__MACOSX/._t.csv": ""}),
    "Parquet": written(FRAME.to_parquet),
    "Parquet in groups, with an index": written(
        lambda file: FRAME.set_axis(FRAME.index.to_numpy() ** 2).to_parquet(file, row_group_size=7)
    ),
    "workbook": workbook(),
    "workbook with a title": workbook((3, 2), [["Sales"], []]),
    "workbook with notes": workbook(notes=[["Read me"], ["first"]], empty=[]),
}

# Each form that is in doubt, with the words that its message must have.
REFUSED = {
    "cp1252": (CLEAN.encode("cp1252"), r"line \d+ of .* not text in utf-8.*encoding"),
    "short row": (with_line("Oslo,1"), "line 12 of .* has 2 cell"),
    "long row": (with_line("Oslo,1,5,2021-03-01,1,2"), "line 12 of .* has 6 cell"),
    "long row that ends in a gap": (with_line("Oslo,1,5,2021-03-01,1,"), "line 12 of .* 6 cell"),
    "remark between rows": (with_line("see below"), "line 12 of .* has 1 cell"),
    "cut in the last row": (CLEAN + "Oslo,17", "line 42 of .* has 2 cell"),
    "open quote": (CLEAN + '"Oslo,1,,1,1\nOslo,1,,1,1\n', "a quote in line 42"),
    "ditto marks": (with_line('",1,,1,1\nOslo,2,,2,2\n",3,,3,3'), "quote in line 12 .* line 14"),
    "rows above the header": ("".join([*LINES[:2], HEADER, *LINES[2:]]), "line 3 .* line 1 above"),
    "no header": ("".join(LINES), "has no column"),
    "units below the header": (with_line(",$,-,%,kg", 0), "line 2"),
    "two columns of one name": (CLEAN.replace("\n", ",price\n"), "two columns named 'price'"),
    "JSON": (FRAME.to_json(orient="records", lines=True, date_format="iso"), "is not CSV"),
    "header only": (HEADER, "no rows"),
    "empty": ("", "is empty"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-30], "as a compressed table"),
    "cut Parquet": (written(FRAME.to_parquet)[:-30], "as Parquet"),
    "cut workbook": (workbook()[:-30], "as a workbook"),
    "zip of two files": (zipped(a=CLEAN, b=CLEAN), "archive of 2 files"),
    "two sheets": (workbook(copy=[list(FRAME), [1] * 5]), "sheets .*'copy', 'Sheet'.*sheet"),
}
