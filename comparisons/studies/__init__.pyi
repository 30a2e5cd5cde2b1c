from .framework.lesson import ALPHA as ALPHA
from .framework.lesson import Lesson as Lesson
from .framework.running import run_as_script as run_as_script
from .framework.settings import SettingError as SettingError
from .framework.settings import StudySettings as StudySettings
from .framework.settings import setting as setting
