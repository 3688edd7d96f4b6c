#pragma once

#if defined(_WIN32)
#define NATTEN_EXPORT extern "C" __declspec(dllexport)
#else
#define NATTEN_EXPORT extern "C" __attribute__((visibility("default")))
#endif
