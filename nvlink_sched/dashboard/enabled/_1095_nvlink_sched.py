"""What both panels need, and the refusal in Horizon's own launch dialog."""

FEATURE = "nvlink_sched"
ADD_INSTALLED_APPS = ["nvlink_sched.dashboard"]
ADD_ANGULAR_MODULES = ["horizon.nvlink"]
ADD_JS_FILES = ["nvlink/launch-refusal.js", "nvlink/live.js"]
ADD_SCSS_FILES = ["nvlink/nvlink.scss"]
