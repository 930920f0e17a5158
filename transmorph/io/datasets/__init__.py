"""Case and subject lists: CSV manifests, directories, glob patterns and Learn2Reg datasets."""
