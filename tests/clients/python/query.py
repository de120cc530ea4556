"""query.py duckdb|pyarrow PATH prints a Parquet file's or directory's records as JSON, with bytes as
lists of numbers. query.py sql QUERY prints DuckDB's answer."""

import json
import os
import sys

import duckdb
import pyarrow.parquet

engine, argument = sys.argv[1:]
if engine == "sql":
    print(json.dumps(duckdb.sql(argument).fetchall(), default=str))
    sys.exit()
if engine == "pyarrow":
    table = pyarrow.parquet.read_table(argument)
    rows = table.set_column(3, "timestamp", table["timestamp"].cast("int64")).to_pylist()
else:
    files = argument + "/**/*.parquet" if os.path.isdir(argument) else argument
    result = duckdb.sql(f"select * replace (epoch_ms(timestamp) as timestamp) from '{files}'")
    rows = [dict(zip(result.columns, row)) for row in result.fetchall()]
for row in sorted(rows, key=lambda row: (row["partition"], row["offset"])):
    row["headers"] = [[header["key"], header["value"]] for header in row["headers"] or []]
    row.pop("date", None)
    print(json.dumps(row, default=list))
