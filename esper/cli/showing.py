"""`--cfg job`, where Hydra alone would print less than the job is."""

from argparse import ArgumentParser
from collections.abc import Sequence

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from esper.cli.flags import Request
from esper.cli.folders import literal
from esper.cli.layers import job_config
from esper.cli.plugins import portable
from esper.config import with_key_names
from esper.config.composer import plain
from esper.errors import ConfigError


def job_as_yaml(request: Request, plugins: str | None, trust: Sequence[str]) -> str | None:
    """The job with `config_json` laid over, and its plugins; None if Hydra can print it."""
    parser = ArgumentParser(add_help=False)
    parser.add_argument("--cfg")
    parser.add_argument("--package", "-p", default="_global_")
    flags = parser.parse_known_args(request.flags)[0]
    if flags.cfg != "job":
        return None
    whole = request.compose()
    if not (plugins or whole.get("config_json")):
        return None
    HydraConfig.instance().set_config(whole)  # for ${hydra:...}
    composed = plain(whole)
    values = with_key_names(job_config(composed, request.overrides, trust, plugins))
    values["plugins"] = portable(f"{plugins or ''},{composed.get('plugins') or ''}") or None
    if flags.package == "_global_":
        return OmegaConf.to_yaml(literal(values))
    section = OmegaConf.select(literal(values), flags.package)
    if section is None:
        raise ConfigError(f"--package names {flags.package}, and there is no such section.")
    if not OmegaConf.is_config(section):
        return f"{section}\n"
    return f"# @package {flags.package}\n{OmegaConf.to_yaml(section)}"
