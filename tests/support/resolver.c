/* Preloaded in place of the resolver, so that no lookup leaves the machine.
   Each lookup of a name takes the next line of the file at $ANSWERS: an address, or anything else to fail.
   A name that starts with "slow" is never answered. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int lookups;

int getaddrinfo(const char *name, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo numeric = hints ? *hints : (struct addrinfo){0};
    numeric.ai_flags = AI_NUMERICHOST;
    if (numeric.ai_family == AF_INET6) /* libcurl asks for each family apart, and only one is counted */
        return EAI_NONAME;
    if (!name || inet_addr(name) != INADDR_NONE)
        return real(name, port, &numeric, found);

    while (strncmp(name, "slow", 4) == 0)
        sleep(60);

    char answer[64] = "none";
    FILE *answers = fopen(getenv("ANSWERS"), "r");
    for (int left = __sync_add_and_fetch(&lookups, 1); left; left--)
        if (fscanf(answers, "%63s", answer) != 1)
            answer[0] = '?';
    fclose(answers);
    return real(answer, port, &numeric, found);
}
