import re

import pytest

from edgesched_agent.cli.simulation.inputs import read_jobs, read_nodes
from edgesched_agent.config.exits import BadInput
from edgesched_coordinator.fairshare.engine.replay import JobRow, NodeRow

HEADER = "id,submit_s,account,devices,duration_s,min_runtime_s,priority\n"
CLEAN = HEADER + "a,0,R/d,0.5,100000,3600,-1\nb,1234.5,R/d,8,60,0,0\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
JOBS = [JobRow("a", 0, "R/d", 0.5, 100000, 3600, -1), JobRow("b", 1234.5, "R/d", 8, 60, 0)]


@pytest.fixture
def read(tmp_path):
    def read(text, reader=read_jobs, warn=pytest.fail):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return reader(str(tmp_path / "list.csv"), warn)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        SEMICOLONS,
        SEMICOLONS.replace("3600", "3.600").replace("1234", "1.234").replace("100000", "100\xa0000"),
        "sep=|\n" + CLEAN.replace(",", "|"),
        "Jobs, by id,,\n,,,\n" + CLEAN.replace("\nb", "\n\n,,,,,,\nb") + "\n\n",
        CLEAN.replace("id,submit_s", " ID , Submit (s)").replace("min_runtime_s", "Min Runtime S"),
        CLEAN.replace("3600", '"3,600"').replace("1234.5", '"1,234.5"').replace("100000", "1E+05"),
        "\n".join(",".join(['"x;\ny"', *line.split(",")[::-1]]) for line in CLEAN.splitlines()),
        CLEAN.replace("devices", "GPUs").replace("min_runtime_s", "Min runtime (h)").replace("3600", "1"),
        CLEAN.replace("100000", "1-03:46:40").replace("3600", "1h").replace("60,0", "0:01:00,0 s"),
    ],
    ids=range(12),
)
def test_a_list_from_a_spreadsheet_reads_like_a_clean_one(read, text):
    warnings = []
    assert read(text, warn=warnings.append) == JOBS
    assert all("the column 'x;\\ny' is not read" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((HEADER + "a,0,x,1,3.600,0,0").replace(",", ";"), "column duration_s: '3.600' may be 3.6 or 3600"),
        (SEMICOLONS + "c;0.25;x;1;1,500;0;0", "row 4, column duration_s: '1,500' may be"),
        (CLEAN + "\nc,0,x,two,1,0,0", "row 5, column devices: 'two' is not a number"),
        (CLEAN + "c,0,x,1.5,1,0,0", "row 4, column devices: 1.5 must be a whole number"),
        (CLEAN + "c,-1,x,1,1,0,0", "row 4, column submit_s: '-1' must be from 0"),
        (CLEAN + "c,0,x,1,1e999,0,0", "row 4, column duration_s: '1e999' must be from 0"),
        (CLEAN + "c,0,x,1", "row 4, column duration_s: it is empty"),
        (CLEAN + "c,0,x,0,5,1,0,0", "row 4, column 8: the header has no such column"),
        (CLEAN + "a,0,x,1,1,0,0", "row 4, column id: 'a' is also in row 2"),
        (CLEAN + "Total,0,,9,1,0,0", "row 4, column id: 'Total' looks like a row of sums"),
        (CLEAN.replace("a,0", '"a,0'), "row 2: malformed CSV"),
        (CLEAN.replace("devices", "device"), "no column devices; is it 'device'?"),
        (CLEAN.replace("priority", "priority,ID"), "the column id is given twice"),
        (HEADER, "no rows"),
        ("", "it is empty"),
        ("z,0,x,1,1,0,0\n" + CLEAN, "row 1 looks like data, but the header is below it"),
        (CLEAN + "c,0,x,1,1:30,0,0", "row 4, column duration_s: '1:30' is not a number"),
        (HEADER[:-1] + ",gpu_model,gpu_type\na,0,x,1,1,0,0,L4,T4", "device_model is given twice"),
    ],
    ids=range(18),
)
def test_an_error_names_the_row_and_column(read, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(text)


def test_optional_columns_and_a_near_miss(read):
    warnings = []
    text = HEADER[:-1] + ",cpus,memory_bytes,device_model,defer\na,0,,0,1,0,,0.5,2GiB,A100 | L4,9\n"
    expected = JobRow("a", 0, "default", 0, 1, 0, 0, 0.5, 2 << 30, frozenset({"a100", "l4"}))
    assert read(text, warn=warnings.append) == [expected]
    assert "the column 'defer' is not read; did you mean 'defer_s'?" in warnings[0]


def test_columns_under_other_names_and_units(read):
    text = HEADER[:-1] + ",GPU type,Memory (GiB),cores,defer_h\na,0,x,1,1,0,0,L4,1.5,2,0.5\n"
    assert read(text) == [JobRow("a", 0, "x", 1, 1, 0, 0, 2, 3 << 29, frozenset({"l4"}), 1800)]
    assert read("name,gpus,gpu_model,ram_gb\na,2,L4,64", read_nodes) == [NodeRow("a", 2, None, 64e9, "L4")]


def test_whatever_is_not_read_is_named(read):
    warnings = []
    read("name,devices,count,blank,gpus,\na,1,4,,2,x\n#b,1\n", read_nodes, warnings.append)
    assert "the columns 'count', 'gpus', 6 are not read" in warnings[0]
    assert "the row 3 will count" in warnings[1]


def test_nodes(read):
    assert read_nodes("2X8", pytest.fail) == [NodeRow("gpu-0", 8), NodeRow("gpu-1", 8)]
    text = "Name;Devices;CPUs;memory_bytes;device_model\na;4;1,5;1E+09;L4\nb;0;;;\n"
    assert read(text, read_nodes) == [NodeRow("a", 4, 1.5, 10**9, "L4"), NodeRow("b", 0)]
    with pytest.raises(BadInput, match="limit of 10,000 rows"):
        read("name,devices\n" + "a,1\n" * 10_001, read_nodes)


@pytest.mark.parametrize("given", ["0x8", "32x", "32", "99999999x8", "2x9999"])
def test_a_bad_count_of_nodes(given):
    with pytest.raises(BadInput, match="--nodes"):
        read_nodes(given, pytest.fail)
