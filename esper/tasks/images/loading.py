"""From settings to an image task."""

from esper.config import TaskConfig
from esper.errors import ConfigError
from esper.tasks.folders import data_folder, users_path
from esper.tasks.images import cifar
from esper.tasks.images.arrays import idx_files, read_idx, read_npz
from esper.tasks.images.class_folders import read_class_folders
from esper.tasks.images.data import Images, hold_out
from esper.tasks.images.digits import load_digits
from esper.tasks.images.sizes import resized
from esper.tasks.images.splits import Found, held_out_size, three_splits
from esper.tasks.images.task import ImageTask, image_task
from esper.tasks.images.vision_sets import read_vision_set


def cifar10(config: TaskConfig) -> ImageTask:
    return _built_in(config, *cifar.load_cifar10(data_folder(config.data_dir)), cifar.CLASSES)


def digits(config: TaskConfig) -> ImageTask:
    return _built_in(config, *load_digits(), tuple("0123456789"))


def vision_set(config: TaskConfig) -> ImageTask:
    return _from_found(config, read_vision_set(config.name, data_folder(config.data_dir)))


def users_images(config: TaskConfig) -> ImageTask:
    path = users_path(config.path, "images")
    if path.is_file() and path.suffix.lower() == ".npz":
        return _from_found(config, read_npz(path))
    if path.is_file():
        raise ConfigError(
            f"{path} is no .npz file. task.path takes that, a folder of class folders, "
            "or a folder of IDX files."
        )
    if files := idx_files(path):
        return _from_found(config, read_idx(files))
    return _from_found(config, read_class_folders(path, config.image_size))


def _built_in(
    config: TaskConfig, train: Images, test: Images, classes: tuple[str, ...]
) -> ImageTask:
    splits = (*hold_out(train, config.val_size or held_out_size(len(train))), test)
    train, validation, test = resized(splits, config.image_size)
    return image_task(config, train, validation, test, classes)


def _from_found(config: TaskConfig, found: Found) -> ImageTask:
    splits, classes = three_splits(found, config.val_size)
    train, validation, test = resized(splits, config.image_size)
    return image_task(config, train, validation, test, classes)
