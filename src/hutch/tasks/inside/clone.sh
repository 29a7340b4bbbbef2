# Clones $URL into /source, and prints the commit that it is at.
set -eu
if [ -z "$COMMIT" ]; then
    git clone --quiet --depth=1 ${BRANCH:+"--branch=$BRANCH"} -- "$URL" /source
    cd /source
else
    git init --quiet --initial-branch=main /source
    cd /source
    git remote add origin "$URL"
    # Not every server hands out a commit by its hash, and none does by a short one.
    if ! git fetch --quiet --depth=1 origin "$COMMIT" 2>/dev/null || ! git cat-file -e "$COMMIT" 2>/dev/null; then
        # Elsewhere, since later commits may have the very answer that the agent is to find.
        git clone --quiet --bare -- "$URL" /whole
        if ! COMMIT=$(git -C /whole rev-parse --quiet --verify "$COMMIT^{commit}"); then
            echo "fatal: the commit was not found" >&2
            exit 1
        fi
        GIT_ALLOW_PROTOCOL=file git fetch --quiet --depth=1 file:///whole "$COMMIT"
    fi
    if [ -n "$BRANCH" ]; then git checkout --quiet -B "$BRANCH" "$COMMIT"; else git checkout --quiet "$COMMIT"; fi
fi
if [ -e .gitmodules ]; then
    git submodule --quiet update --init --recursive --depth=1 2>/dev/null || {
        git submodule --quiet deinit --all --force
        rm -rf .git/modules
        git submodule --quiet update --init --recursive
    }
fi
git rev-parse --quiet --verify HEAD || true
