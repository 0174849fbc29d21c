"""Build click options from the fields of the settings classes."""

import typing
from collections.abc import Callable
from typing import Any

import click

from popbias_spark.cli.outcome import OutcomeFile
from popbias_spark.config.settings_base import Settings, format_option_name

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_CONFIG_FILE_ONLY_SETTINGS = ("thresholds",)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return a decorator equivalent to writing `decorators` in order above a function."""

    def apply_decorators(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


spark_options = combine_decorators(
    click.option("--master", metavar="URL", help="Spark master URL. Default: local mode, on all cores."),
    click.option("--conf", metavar="KEY=VALUE", multiple=True, help="A Spark setting. May be repeated."),
    click.option("--verbose", is_flag=True, help="Show the plan and Spark's log, which can contain input rows."),
    click.option("--quiet", is_flag=True, help="Suppress progress messages."),
    click.option(
        "--outcome",
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=lambda context, _, location: setattr(context.ensure_object(OutcomeFile), "location", location),
        help="Write the exit code and any error to this path as JSON, for schedulers that receive no exit code.",
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only the rows, as JSON lines.")
details_option = click.option(
    "--details", is_flag=True, help="Add the secondary metrics to the summary, such as alignment, bounds and tail fits."
)
config_option = click.option("--config", metavar="FILE", help="TOML file of options. The command line overrides it.")


def build_setting_options(*settings_classes: type[Settings]) -> Decorator:
    """Return a decorator that adds one option for each field name of `settings_classes`. The first class wins."""
    fields: dict[str, Any] = {}
    for settings_class in settings_classes:
        fields |= {name: field for name, field in settings_class.model_fields.items() if name not in fields}
    options = [_build_option(name, field) for name, field in fields.items() if name not in _CONFIG_FILE_ONLY_SETTINGS]
    return combine_decorators(*options)


def build_audit_options(*settings_classes: type[Settings]) -> Decorator:
    """Return a decorator that adds LOG, `--out`, the fields of `settings_classes` and the runtime options."""
    return combine_decorators(
        click.argument("log", required=False, metavar="LOG"),
        click.option("--out", metavar="REPORTS", help="Delta table for the reports: a path, or schema.table."),
        config_option,
        json_option,
        build_setting_options(*settings_classes),
        spark_options,
    )


def _build_option(name: str, field: Any) -> Decorator:
    """Build an untyped option. The settings class validates it, as it does values from a config file or Python."""
    flag = format_option_name(name)
    help_text = field.description
    if field.annotation is bool:
        return click.option(flag, name, is_flag=True, default=None, help=help_text)
    if field.annotation == bool | None:
        return click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=help_text)
    if not field.is_required() and field.default is not None:
        help_text += f" Default: {format_default_value(field.default)}."
    return click.option(flag, name, metavar=get_option_metavar(field), help=help_text)


def get_option_metavar(field: Any) -> str:
    """Return the choices of a `Literal` field joined by "|", or else the field's declared metavar."""
    for annotation in (field.annotation, *typing.get_args(field.annotation)):
        if typing.get_origin(annotation) is typing.Literal:
            return "|".join(typing.get_args(annotation))
    return field.json_schema_extra["metavar"]


def format_default_value(value: object) -> str:
    """Format a setting's default value in command-line syntax."""
    if isinstance(value, tuple):
        return ",".join(map(format_default_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
