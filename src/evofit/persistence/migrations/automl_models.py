"""Convert the content of an AutoML model file to the current format."""

from typing import Any

from evofit.persistence.migrations import format2_models, format3_members


def migrate_automl_model(content: dict[str, Any]) -> dict[str, Any]:
    if content["evofit_format"] <= format2_models.LAST_FORMAT:
        content = content | {"model": format2_models.convert_model(content["model"])}
    elif content["evofit_format"] == 3:
        content = format3_members.add_member_specs(content)
    return content
