@echo off
rem For Windows: `.\make demo` and `.\make test`. Each sets up what it needs.
rem PYTHON names the interpreter, and WHEEL a wheel to install in place of compiling.
setlocal
cd /d "%~dp0"
if not "%~1"=="demo" if not "%~1"=="test" (
  echo Give demo or test. 1>&2
  exit /b 2
)
if not defined PYTHON set PYTHON=python
if not defined WHEEL set WHEEL=.
set RUN=.venv\Scripts\python.exe -m

if not exist .venv\installed (
  echo Building Tokenloom. This takes several minutes. To build it again, delete the folder .venv.
  "%PYTHON%" -m venv .venv || exit /b 1
  %RUN% pip install --quiet "%WHEEL%[server]" pytest pytest-timeout || exit /b 1
  echo.> .venv\installed
)
if "%~1"=="demo" %RUN% tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --bits 8 --max-tokens 300
if "%~1"=="test" %RUN% pytest -q tests\portable
exit /b %errorlevel%
