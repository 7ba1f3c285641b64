# With NARROWBIT_SANITIZE, compiles a library's sources again as the objects `<library>_sanitized`,
# under ASan and UBSan. What links them is sanitized too. The library stays fit for Python to load.
function(add_sanitized_copy library)
  if(NOT (NARROWBIT_SANITIZE AND NARROWBIT_TESTS))
    return()
  endif()
  set(copy ${library}_sanitized)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  get_target_property(sources ${library} SOURCES)
  add_library(${copy} OBJECT ${sources})
  target_include_directories(${copy} PRIVATE $<TARGET_PROPERTY:${library},INCLUDE_DIRECTORIES>)
  target_compile_options(${copy} PRIVATE $<TARGET_PROPERTY:${library},COMPILE_OPTIONS> -O1
                                 PUBLIC ${sanitizers} -g1)
  target_link_options(${copy} PUBLIC ${sanitizers})
endfunction()
