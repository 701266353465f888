import numpy as np
import pytest

from moescope.errors import MoescopeError
from moescope.formats import open_routing

COUNTS = [[1842, 12000, 0, 158], [3000, 4000, 5000, 2000], [7, 13990, 1, 2]]
BARE = "1842,12000,0,158\n3000,4000,5000,2000\n7,13990,1,2\n"
MATRIX = "layer,e0,e1,e2,e3\n0,1842,12000,0,158\n1,3000,4000,5000,2000\n2,7,13990,1,2\n"
LIST = "layer,expert,count\n" + "".join(f"{row},{e},{n}\n" for (row, e), n in np.ndenumerate(COUNTS))


def rewritten(text, number=str, delimiter=","):
    rows = (line.split(",") for line in text.splitlines())
    return "".join(delimiter.join(number(int(c)) if c.isdigit() else c for c in cells) + "\n" for cells in rows)


SAVED = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "upper case": str.upper,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "title": lambda text: "Expert load, Tuesday\n\n" + text,
    "title and semicolons": lambda text: "Expert load, Tuesday;;\n" + text.replace(",", ";"),
    "comment": lambda text: "# 3 layers, 4 experts\n" + text,
    "code fence": lambda text: f"```\n{text}```\n",
    "margins": lambda text: "".join(f",{line},\n" for line in text.splitlines()),
    "floats": lambda text: rewritten(text, "{:.1f}".format),
    "three decimals": lambda text: rewritten(text, "{:.3f}".format),
    "savetxt": lambda text: rewritten(text, "{:.18e}".format),
    "decimal commas": lambda text: rewritten(text, "{},0".format, ";"),
    "thousands": lambda text: rewritten(text, lambda n: f"{n:,}".replace(",", "\u00a0"), ";"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **hints):
        (tmp_path / "load.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_routing(tmp_path / "load.csv", **hints)

    return read


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", [BARE, MATRIX, LIST], ids=["bare", "matrix", "list"])
def test_a_table_reads_the_same_however_it_was_saved(read, text, saved):
    load = read(SAVED[saved](text))
    assert (load.model.layers, load.tally().counts.tolist()) == ((0, 1, 2), COUNTS)


@pytest.mark.parametrize(
    ("text", "layers"),
    [
        ("0,1,2,3\n5,6,7,8\n", (0,)),
        ("# layer,0,1,2,3\n3,5,6,7,8\n", (3,)),
        (",0,1,2,3\n3,5,6,7,8\n", (3,)),
        ("e0,e1,e2,e3\nL3,5,6,7,8\n", (3,)),
        ("model.layers.3.mlp,5,6,7,8\n", (3,)),
        ("Expert 1,Expert 2,Expert 3,Expert 4\n0,0,0,0\n5,6,7,8\n", (1,)),
        ("3,0,layer,1,2,total\n8,5,3,6,7,26\n", (3,)),
        ("3,0,5\n3,1,6\n3,2,7\n3,3,8\n", (3,)),
        ("rank,Count,Expert ID,layer_id\n0,2,0,3\n1,3,0,3\n0,6,1,3\n0,7,2,3\n0,8,3,3\n", (3,)),
        ("layer,expert,count\n3,0,5\n3,1,6\nlayer,expert,count\n3,2,7\n3,3,8\n", (3,)),
    ],
)
def test_headers_and_labels_say_where_each_count_belongs(read, text, layers):
    load = read(text)
    assert (load.model.layers, load.tally().counts.tolist()) == (layers, [[5, 6, 7, 8]])


def test_commas_group_thousands_where_no_count_could_be_a_decimal(read):
    assert read('"1,842","12,000",0,"1,000,000"\n').tally().counts.tolist() == [[1842, 12000, 0, 1000000]]


ROUTES = np.random.default_rng(0).integers(0, 8, (100, 3, 2))  # [tokens, layers, k]


def route_log(row):
    return "".join(row.format(*where, expert) + "\n" for where, expert in np.ndenumerate(ROUTES))


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("layer,expert", "{1},{3}"),
        ("token,expert_id,layer_idx", "{0},{3},{1}"),
        ("turn,step,layer,slot,expert,weight", "0,{0},{1},{2},{3},0.5"),
    ],
)
def test_in_a_list_without_counts_each_row_is_one_route(read, header, row, saved):
    load = read(SAVED[saved](f"{header}\n{route_log(row)}"))
    assert load.tally().counts.tolist() == [np.bincount(ids.ravel()).tolist() for ids in ROUTES.swapaxes(0, 1)]
    assert "experts" in load.assumed
    assert bool(load.notes) == (header != "layer,expert"), "another column might have held counts"


@pytest.mark.parametrize("row", ["{1},{3}", "{3};{1}", "{0},{1},{3}", "{0},{1},{2},{3},0.5"])
def test_a_log_of_routes_without_a_header_is_not_taken_for_a_matrix(read, row):
    with pytest.raises(MoescopeError, match="add a header, such as `layer,expert`"):
        read(route_log(row))


def test_a_narrow_matrix_is_told_from_a_log_by_its_equal_sums(read):
    assert read("0,0\n" + "3,7\n5,5\n" * 6 + "1,0\n").model.layers == tuple(range(1, 14))


@pytest.mark.parametrize("name", ["routes-long.csv", "routes-pairs.csv"])
def test_route_logs_that_people_have_brought(test_data, name):
    counts = open_routing(test_data / "faults" / name).tally().counts
    assert (counts.shape, counts[0].tolist()) == ((3, 8), [12, 15, 13, 4, 9, 11, 9, 7])


def test_a_list_without_zeros_does_not_claim_to_know_the_experts(read):
    text = "layer,expert,count\n0,0,5\n0,2,5\n1,1,10\n"
    assert "experts" in read(text).assumed
    assert read(text, experts=4).tally().counts.tolist() == [[5, 0, 5, 0], [0, 10, 0, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3,4\n5,6,7\n", "ragged rows: line 2 has 3 cells"),
        ("1,2,3,4\n5,-6,7,8\n", "line 2: the count '-6'"),
        ("1,2,3,4\n5,NaN,7,8\n", "line 2: the count 'NaN'"),
        ("1,2,3,4\n5,,7,8\n", "line 2: the count ''"),
        ("1,2,3,4\n#REF!,6,7,8\n", "line 2: the count '#REF!'"),
        ("0.25,0.25,0.5,0\n", "'0.25' is not a whole number"),
        ("12.000;7;8;9\n", "may be thousands or a decimal"),
        ("12,000;7,000;1842,000\n", "may be thousands or a decimal"),
        ("0,9,9,5\n1,8,9,7\n2,9,3,5\n", "may be layer numbers"),
        ("expert,layer_0,layer_1\n0,5,6\n1,7,8\n", "transpose"),
        ("layer,0,1,3\n0,5,6,7\n", "number every expert once"),
        ("layer,#REF!,1,2\n0,5,6,7\n", "number every expert once"),
        (MATRIX + "Total,1,2,3,4\n", "'Total' is no layer number"),
        (MATRIX + "2,1,2,3,4\n", "more than one row"),
        ("layer,expert,count,tokens\n0,1,2,3\n", "only one column each"),
        ("layer,expert,frequency\n0,0,12\n0,1,7\n", "name a column `count`"),
        ("layer,expert,count\n", "no rows"),
        ("layer,expert,count\n0,99999999999,1\n", "beyond the limit"),
        ("layer,expert,count\n99999,0,1\n", "beyond the limit"),
        ("layer,expert,count\n-1,0,1\n", "'-1' is no layer number"),
        ("1,2,3,1e300\n", "whole number from 0 to"),
        ("0,0,0,0\n", "every count is 0"),
        ("just some words\n", "no counts found"),
        (BARE.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_or_ambiguous_table_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(MoescopeError, match=f"load.csv: .*{cause}"):
        read(text)
