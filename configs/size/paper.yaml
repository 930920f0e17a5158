# @package _global_
# Every network has the paper's size.
