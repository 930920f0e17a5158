# @package _global_
# A network that has a file in small/ uses that file's options.
