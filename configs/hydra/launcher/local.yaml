# The default: joblib, with one job at a time on each GPU, or on the CPU.
# It does not extend the plugin's config, so that a single run does not depend on the plugin.
_target_: hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher
n_jobs: ${transmorph.gpu_count:}
