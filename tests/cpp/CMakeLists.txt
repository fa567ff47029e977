# Programs that the tests run. Each is linked to the library's own objects.
