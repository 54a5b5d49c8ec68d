cmake_minimum_required(VERSION 3.20)
project(consumer CXX)

find_package(rdmad 0.1 REQUIRED)
add_executable(consumer consumer.cc)
target_link_libraries(consumer PRIVATE rdmad::client)
