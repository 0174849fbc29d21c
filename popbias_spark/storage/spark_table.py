"""The Spark backend, for a table on any file system or in the catalog. It uses only public SQL and writer APIs."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import ParseException, PySparkException
from pyspark.sql import SparkSession, functions

from popbias_spark.errors import InputError, SettingsError
from popbias_spark.readers.table_paths import describe_catalog_table, open_file_system, resolve_catalog_table
from popbias_spark.redaction import redact_credentials
from popbias_spark.schema.column_declaration import get_columns
from popbias_spark.schema.common_fields import StoredReport
from popbias_spark.spark.compatibility import (
    convert_to_arrow_schema,
    create_dataframe,
    from_arrow,
    is_connect,
    suppress_query_loggers,
    to_arrow,
)
from popbias_spark.spark.sql_utils import get_isolated_session, quote_spark_identifier, summarise_spark_error
from popbias_spark.storage.delta_common import (
    DELTA_LOG_DIRECTORY,
    MAX_SMALL_FILES,
    NEW_TABLE_PROPERTIES,
    TARGET_FILE_BYTES,
    WriteConflictError,
    create_table_access_error,
    has_commit,
    require_unused_location,
)
from popbias_spark.storage.table_schema import MissingColumn, find_missing_columns, format_commented_type

# The prefix of the `userMetadata` and `txnAppId` of popbias's commits.
_COMMIT_PREFIX = "popbias "
_CONFLICT_ERROR_PATTERN = re.compile(
    r"(Concurrent\w+|ProtocolChanged|MetadataChanged)Exception|DELTA_CONCURRENT|DELTA_\w+_CHANGED"
)
_SESSION_CONF = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.variable.substitute": "false",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.sources.partitionOverwriteMode": "static",
    # The table has many columns and few rows, so code generation takes far longer than interpretation.
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.databricks.delta.replaceWhere.dataColumns.enabled": "true",
    "spark.databricks.delta.optimize.minFileSize": str(TARGET_FILE_BYTES // 2),
    "spark.databricks.delta.optimize.maxFileSize": str(TARGET_FILE_BYTES),
}
# Override session defaults that would upgrade the Delta protocol and make the table unreadable to other clients.
_MINIMAL_PROTOCOL_PROPERTIES = {"delta.enableDeletionVectors": "false", "delta.columnMapping.mode": "none"}


class SparkDeltaBackend:
    """A `DeltaBackend` for the path or catalog table `location`.

    Attributes:
        spark: The caller's session, whose configuration is not modified.
        catalog_name: The quoted name of a catalog table, or None for a path.
        name: The table's name in messages, without credentials.
        sql_identifier: The table's name in a FROM clause.
    """

    def __init__(self, spark: SparkSession, location: str) -> None:
        self.spark = spark
        self.catalog_name = resolve_catalog_table(spark, location, include_temporary=False)
        if self.catalog_name and "." not in location:
            # Qualify the name, or the `reports` view would shadow a table of that name.
            self.catalog_name = quote_spark_identifier(spark.catalog.currentDatabase(), location)
        self._location = location if self.catalog_name else open_file_system(spark, location).location
        self.name = redact_credentials(self._location.removeprefix("file:"))
        self.sql_identifier = self.catalog_name or quote_spark_identifier("delta", self._location)

    @contextmanager
    def open_session(self) -> Iterator[SparkSession]:
        """Yield an isolated session that is tuned for a small, wide table, and translate Spark's errors.

        Raises:
            SettingsError: Delta is not configured in the session.
            PopbiasError: A Spark operation in the `with` block failed.
        """
        try:
            with suppress_query_loggers():
                yield self._isolated_session
        except (Py4JJavaError, PySparkException) as error:
            reason = summarise_spark_error(error)
            if "DELTA_CONFIGURE_SPARK_SESSION" in reason:
                raise self._create_missing_delta_error() from error
            raise create_table_access_error(self.name, reason) from error

    def get_storage_uri(self) -> str:
        """Return the table's URI. For a catalog table that does not exist yet, return its schema's URI."""
        if not self.catalog_name:
            return self._location
        with self.open_session() as spark:
            if self._has_table():
                return self._catalog_description.get("Location", "")
            schema_name = self.catalog_name.rpartition(".")[0]
            # With pandas 3, `catalog.getDatabase` fails on the Connect client of Spark 3.5.
            rows = spark.sql(f"DESCRIBE SCHEMA {schema_name}").collect()
            return next((value for key, value in rows if key == "Location"), "")

    def get_local_directory(self) -> Path | None:
        """Return the storage URI as a path if it is on this machine's disk, and otherwise None."""
        scheme, _, path = self.get_storage_uri().partition(":")
        return Path("/", path.lstrip("/")) if scheme == "file" and not is_connect(self.spark) else None

    def read_schema(self) -> pa.Schema | None:
        """Return the table's schema, or None if the table does not exist yet."""
        with self.open_session() as spark:
            if not self._has_table():
                return None
            if self.catalog_name and self._catalog_description.get("Provider", "").lower() != "delta":
                raise InputError(f"{self.name} is not a Delta table. It was not modified. Specify another table.")
            return convert_to_arrow_schema(spark.table(self.sql_identifier).schema)

    def query(self, sql: str) -> pa.Table:
        """Run a query in the isolated session, and collect the result."""
        with self.open_session() as spark:
            return to_arrow(spark.sql(sql))

    def create(self, report_type: type[StoredReport]) -> None:
        """Create an empty table for `report_type`, unless a concurrent writer has created it."""
        columns_ddl = ", ".join(
            f"{quote_spark_identifier(column.name)} {format_commented_type(column)}"
            for column in get_columns(report_type)
        )
        properties = NEW_TABLE_PROPERTIES | _MINIMAL_PROTOCOL_PROPERTIES
        with self._open_commit_session(self._has_table) as spark:
            if self.catalog_name:
                properties_ddl = ", ".join(f"'{name}' = '{value}'" for name, value in properties.items())
                spark.sql(
                    f"CREATE TABLE IF NOT EXISTS {self.catalog_name} ({columns_ddl}) USING delta"
                    f" TBLPROPERTIES ({properties_ddl})"
                )
            else:  # CREATE TABLE would reject a directory that contains the lock file
                empty_frame = create_dataframe(spark, [], columns_ddl)
                empty_frame.write.options(**properties).save(self._location, "delta", "ignore")

    def add_columns(self, missing_columns: Sequence[MissingColumn]) -> None:
        """Add `missing_columns` with ALTER TABLE."""

        def has_schema_changed() -> bool:
            return find_missing_columns(self.read_schema(), self.name) != missing_columns

        column_definitions = []
        for missing in missing_columns:
            field_path = [segment for array_name in missing.parent_path for segment in (array_name, "element")]
            identifier = quote_spark_identifier(*field_path, missing.column.name)
            column_definitions.append(f"{identifier} {format_commented_type(missing.column)}")
        with self._open_commit_session(has_schema_changed) as spark:
            spark.sql(f"ALTER TABLE {self.sql_identifier} ADD COLUMNS ({', '.join(column_definitions)})")

    def get_write_version(self) -> int:
        """Return the version after popbias's last write, or the oldest version in the Delta log if there is none.

        Other commits, such as compactions, do not change it.
        """
        metadata_by_version = self._read_commit_metadata()
        next_versions = (
            version + 1 for version, metadata in metadata_by_version.items() if metadata.startswith(_COMMIT_PREFIX)
        )
        return max(next_versions, default=min(metadata_by_version))

    def overwrite(self, rows: pa.Table, predicate: str, write_version: int) -> None:
        """Compact small files if needed, and replace the rows that match `predicate` in one commit.

        Delta accepts one commit per `txnAppId` and `txnVersion`, so only one of the writers that read the same
        `write_version` succeeds. The others fail if they are concurrent with it, and are silently skipped if they
        are later.

        Raises:
            WriteConflictError: This commit failed or was skipped for that reason.
        """
        commit_id = f"{_COMMIT_PREFIX}{uuid.uuid4()}"
        with self._open_commit_session() as spark:
            [detail] = spark.sql(f"DESCRIBE DETAIL {self.sql_identifier}").collect()
            min_small_file_count = detail["numFiles"] - 2 * detail["sizeInBytes"] / TARGET_FILE_BYTES
            if min_small_file_count >= MAX_SMALL_FILES:
                spark.sql(f"OPTIMIZE {self.sql_identifier}")
            options = {
                # A clone can inherit the transaction versions of its source, but has a different table id.
                "txnAppId": _COMMIT_PREFIX + detail["id"],
                "txnVersion": str(write_version),
                "userMetadata": commit_id,
            }
            frame = from_arrow(spark, rows, spark.table(self.sql_identifier).schema).coalesce(1)
            if self.catalog_name:  # saveAsTable in overwrite mode would reset the table's properties
                frame.writeTo(self.catalog_name).options(**options).overwrite(functions.expr(predicate))
            else:
                frame.write.options(**options, replaceWhere=predicate).save(self._location, "delta", "overwrite")
        if commit_id not in self._read_commit_metadata().values():
            raise WriteConflictError

    @contextmanager
    def _open_commit_session(self, is_already_applied: Callable[[], bool] = lambda: False) -> Iterator[SparkSession]:
        """Yield the isolated session, and translate concurrency errors to `WriteConflictError`.

        `is_already_applied` detects that another writer made the same change, for which catalogs have no common error.
        """
        with self.open_session() as spark:
            try:
                yield spark
            except (Py4JJavaError, PySparkException) as error:
                error_text = f"{type(error).__name__} {summarise_spark_error(error)}"
                if _CONFLICT_ERROR_PATTERN.search(error_text) or is_already_applied():
                    raise WriteConflictError from error
                raise

    def _read_commit_metadata(self) -> dict[int, str]:
        """Return each commit's `userMetadata`, by version."""
        with self.open_session() as spark:
            commits = spark.sql(f"DESCRIBE HISTORY {self.sql_identifier}").collect()
        return {commit["version"]: commit["userMetadata"] or "" for commit in commits}

    def _has_table(self) -> bool:
        if self.catalog_name:
            return self.spark.catalog.tableExists(self.catalog_name)
        file_system = open_file_system(self.spark, self._location)
        log_directory = f"{self._location}/{DELTA_LOG_DIRECTORY}"
        if file_system.exists(log_directory):
            return has_commit(file_system.list_directory(log_directory))
        if file_system.exists(self._location):
            require_unused_location(self.name, file_system.list_directory(self._location))
        return False

    @cached_property
    def _isolated_session(self) -> SparkSession:
        spark = get_isolated_session(self.spark, _SESSION_CONF)
        # Platforms install Delta in different ways, so detect it by whether a Delta statement parses.
        try:
            spark.sql(f"DESCRIBE HISTORY no_such_table_{uuid.uuid4().hex} LIMIT 1").collect()
        except ParseException:
            raise self._create_missing_delta_error() from None
        except PySparkException:
            pass
        return spark

    def _create_missing_delta_error(self) -> SettingsError:
        return SettingsError(
            f"{self.name} requires Delta, which is not configured in this Spark session. Start Spark, or the Connect"
            " server, with Delta's JARs, spark.sql.extensions=io.delta.sql.DeltaSparkSessionExtension and"
            " spark.sql.catalog.spark_catalog=org.apache.spark.sql.delta.catalog.DeltaCatalog, as start_spark() does."
        )

    @cached_property
    def _catalog_description(self) -> dict[str, str]:
        return describe_catalog_table(self.spark, self.sql_identifier)
