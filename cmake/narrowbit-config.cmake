# Defines narrowbit::cpu, and narrowbit::cuda if it was built and CUDA 13's toolkit is found.
include(${CMAKE_CURRENT_LIST_DIR}/narrowbit-core.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/narrowbit-cpu.cmake)

if(EXISTS ${CMAKE_CURRENT_LIST_DIR}/narrowbit-cuda.cmake)
  find_package(CUDAToolkit 13 QUIET)
  if(CUDAToolkit_FOUND)
    include(${CMAKE_CURRENT_LIST_DIR}/narrowbit-cuda.cmake)
  endif()
endif()

foreach(narrowbit_component IN LISTS narrowbit_FIND_COMPONENTS)
  if(TARGET narrowbit::${narrowbit_component})
    set(narrowbit_${narrowbit_component}_FOUND TRUE)
  elseif(narrowbit_FIND_REQUIRED_${narrowbit_component})
    set(narrowbit_FOUND FALSE)
    string(CONCAT narrowbit_NOT_FOUND_MESSAGE
      "The component '${narrowbit_component}' is missing. There is 'cpu', and there is 'cuda' if "
      "narrowbit was built with NARROWBIT_CUDA=ON and CUDAToolkit_ROOT names CUDA 13's toolkit.")
  endif()
endforeach()
