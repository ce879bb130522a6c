# Gives the targets shardcheck::shardcheck (shared) and shardcheck::static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/shardcheck-targets.cmake)
